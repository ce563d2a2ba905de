"""How long a report's page takes to open in Chromium, until every view is drawn.

python benchmarks/report_page.py PAGE.html [--times 5]
"""

import argparse
import shutil
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    parser.add_argument("--times", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.page.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET.split())
        for _ in range(arguments.times):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable")
            started = time.perf_counter()
            page.goto(arguments.page.resolve().as_uri())
            page.wait_for_function("!document.querySelector('[aria-busy]')")
            page.evaluate(PAINTED)
            seconds = time.perf_counter() - started
            metrics = {
                each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]
            }
            print(f"opened in {seconds:.2f} s, with {metrics['ProcessTime']:.2f} s of the renderer's CPU")
            page.close()


if __name__ == "__main__":
    main()
