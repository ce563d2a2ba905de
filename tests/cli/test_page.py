"""The report's page, used in a browser."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import toy
from support.shell import kohaku_ir

import kohaku_ir as kir

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""
ODD = "[bold]dense</script>"

pytestmark = pytest.mark.skipif(
    not (CHROMIUM and shutil.which("dot")) and not os.environ.get("CI"), reason="needs Chromium and Graphviz"
)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())


@contextlib.contextmanager
def opened(browser, path):
    """The page must raise no error, and ask for nothing but itself."""
    page = browser.new_page(viewport={"width": 1300, "height": 700})
    errors, requests, url = [], set(), Path(path).resolve().as_uri()
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    page.goto(url)
    yield page
    page.close()
    assert (errors, requests) == ([], {url})


def settled(page):
    expect(page.locator("[aria-busy]")).to_have_count(0)


def cells(page, rows):
    return page.locator(rows).evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.innerText))")


def width_of(page, pane):
    settled(page)
    return round(page.locator(f"{pane} svg").bounding_box()["width"])


def test_the_page_of_a_gradient(browser):
    """One visit, since a page is slow to make and to open."""
    b, rng = kir.Builder(), np.random.default_rng(0)
    with b.layer("block"), b.layer(ODD):
        y = b.relu(b.matmul(b.input("x", (8, 32)), b.add(b.constant(rng.standard_normal((32, 32))), 1.0)))
    module = b.finish({"y": y})
    module.save("model.kir")
    assert kohaku_ir("report model.kir --grad x --effort 0").code == 0
    assert kohaku_ir("compile model.kir --grad x --effort 0").code == 0
    executable = kir.load_executable("model.kexe")
    with opened(browser, "model.html") as page:
        assert page.title().startswith("model.kir with the gradient of x on 6+4")
        tab_through(page)
        sort_the_layers(page, executable.estimate())
        go_from_a_layer_to_its_choreography(page, executable.estimate())
        move_along_the_timeline(page, executable.estimate().total_cycles)
        find_the_peak(page, executable.module)
        step_through_passes(page)
        reload_and_go_back(page)
        assert page.evaluate(Path(__file__).with_name("least_contrast.js").read_text()) >= 4.5
        pick_a_pass_in_a_narrow_window(page)


def tab_through(page):
    settled(page)
    stops = page.evaluate(
        """() => {
          const all = [...document.querySelectorAll("button, input, [tabindex]")];
          const stops = all.filter((each) => each.tabIndex >= 0 && each.checkVisibility());
          window.visited = [];
          addEventListener("focusin", (event) => visited.push(stops.indexOf(event.target)));
          return stops.map((each) => each.id || each.tagName);
        }"""
    )
    for _ in stops:
        page.keyboard.press("Tab")
    assert page.evaluate("visited") == list(range(len(stops)))
    assert {"timeline", "map", "constants", "code"} <= set(stops) and stops.count("TR") == 2


def sort_the_layers(page, report):
    rows = [[layer.name, f"{layer.cycles:,}"] for layer in report.layers]
    assert [row[:2] for row in cells(page, "#layers tbody tr")] == rows
    by_size = [row for _, row in sorted(zip((layer.cycles for layer in report.layers), rows, strict=True))]
    for expected in (by_size[::-1], by_size, rows):
        page.locator("#layers th", has_text="cycles").locator("button").press("Enter")
        assert [row[:2] for row in cells(page, "#layers tbody tr")] == expected


def go_from_a_layer_to_its_choreography(page, report):
    layer, picture = report.layers[0], page.locator("#layer-pane .picture")
    page.locator("#layers tbody tr").first.press("Enter")
    fusions = cells(page, "#layers tr[aria-level='2']")
    assert [row[1] for row in fusions] == [f"{fusion.cycles:,}" for fusion in layer.fusions]
    assert "gemm: matmul" in fusions[0][0] and "tile_k=32" in fusions[0][0]
    expect(picture).to_contain_text(f"{layer.cycles:,} cycles")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(picture).to_contain_text(re.compile("cluster0.*read_tiles", re.DOTALL))
    by_keys = page.url

    page.get_by_role("button", name="All layers").click()
    picture.locator(".opens", has_text="matmul").first.click()
    expect(picture).to_contain_text("read_tiles")
    assert page.url == by_keys
    page.locator("#section-text").click()
    expect(page.locator("#section-code")).to_contain_text('choreo.engine site="cluster0"')
    page.locator("#section-text").click()

    before = width_of(page, "#layer-pane")
    picture.press("+")
    assert width_of(page, "#layer-pane") == pytest.approx(1.4 * before, abs=2)
    page.locator("#layer-pane").get_by_role("button", name="Fill window").click()
    assert page.locator("#layer-pane").bounding_box() == {"x": 0, "y": 0, "width": 1300, "height": 700}
    page.keyboard.press("Escape")


def move_along_the_timeline(page, total):
    def window():
        return [int(n.replace(",", "")) for n in re.findall(r"[\d,]+", page.locator("#window").inner_text())]

    timeline = page.locator("#timeline")
    assert window()[1] < total
    timeline.press("0")
    assert window() == [0, total]
    timeline.press("+")
    start, end = window()
    timeline.press("ArrowRight")
    assert window()[0] > start and window()[1] - window()[0] == end - start == pytest.approx(total / 2, abs=1)
    expect(timeline).to_be_focused()
    timeline.press("-")
    assert window() == pytest.approx([0, total], abs=1)
    timeline.press("+")

    timeline.evaluate("canvas => canvas.scrollIntoView({block: 'end'})")
    timeline.hover(
        position={key: timeline.bounding_box()[size] - 3 for key, size in (("x", "width"), ("y", "height"))}
    )
    tip = page.locator("#tip").bounding_box()
    assert tip["x"] + tip["width"] <= 1300 and tip["y"] + tip["height"] <= 700


def find_the_peak(page, module):
    alive = cells(page, "#alive tbody tr")
    sizes = [float(row[0].split()[0]) * {"B": 1, "KiB": 1024}[row[0].split()[1]] for row in alive]
    assert sizes == sorted(sizes, reverse=True)
    inputs = [tensor.words * 32 for tensor in module.walk("choreo.tensor") if tensor.role == "input"]
    counted = [size for size, row in zip(sizes, alive, strict=True) if row[2] == "input"]
    assert counted == pytest.approx(sorted(inputs, reverse=True), abs=52)
    peak = re.search(r"peak is ([\d.]+) KiB", page.locator("#peak").inner_text())
    assert 1024 * float(peak[1]) == pytest.approx(sum(sizes), abs=52 * len(sizes))


def step_through_passes(page):
    code = page.locator("#code")
    expect(code).to_contain_text("tensor.add")
    page.locator("#steps button", has_text="simplify").first.click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#steps [aria-pressed=true]")).to_contain_text("fold-constants")
    expect(code.locator(".removed", has_text="tensor.add")).to_have_count(1)
    page.get_by_role("button", name="Next change").click()
    expect(page.locator("#pass-pane .marked.current")).to_contain_text("tensor.constant")
    expect(page.locator("#pass-pane .marked", has_text="tensor.relu")).to_have_count(0)
    page.locator("#show-text").click()
    expect(code).not_to_contain_text("tensor.add")


def reload_and_go_back(page):
    def seen():
        texts = ("#trail", "#window", "#peak", "#lines", "#steps [aria-pressed=true]", "#layers", "#alive")
        width, ticked = width_of(page, "#layer-pane"), page.locator("#constants").is_checked()
        return [width, ticked, *(page.locator(each).inner_text() for each in texts)]

    before = seen()
    page.locator("#constants").check()
    after = seen()
    assert "constant" in after[-1] and "constant" not in before[-1]
    page.reload()
    assert seen() == after
    page.go_back()
    assert seen() == before


def pick_a_pass_in_a_narrow_window(page):
    page.set_viewport_size({"width": 640, "height": 700})
    page.locator("#steps button", has_text="form-fusions").click()
    expect(page.locator("#code")).to_contain_text("plan.fusion")
    expect(page.locator("#code")).to_be_in_viewport(ratio=0.95)
    widths = "[document.documentElement, code].map((each) => each.scrollWidth - each.clientWidth)"
    assert page.evaluate(widths) == [0, 0]


def test_a_long_text_without_cycles_is_whole_and_survives_a_foreign_address(browser):
    toy.chain(5100).save("long.kir")
    assert (
        kohaku_ir("report long.kir --target reference --stop-after toy-merge-one -p toy-merge-one").code == 0
    )
    with opened(browser, "long.html") as page:
        page.goto(f"{page.url}#pass=99&call=5&layer=x&graph=NaN_1_1&full=view")
        expect(page.locator("section:visible h2")).to_have_text(["Passes"])
        expect(page.locator("#lines")).to_have_text("5,103 lines")
        page.locator("#code").press("End")
        expect(page.locator("#code > div > div").last).to_be_in_viewport()
