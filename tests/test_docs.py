"""Runs the examples of the README and the docs, a page at a time, in order, in an empty folder.

A `python` block is run, or written to a file if its fence has a `title="name"`, as is a block of any
other language with a title. In a `console tested` block each `$ ` line is run, and the lines after it
must appear in its output in order; `...` stands for anything, and `# fails` expects an exit code.
"""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from support.shell import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

RUNNER = """
import re, subprocess
from pathlib import Path

def console(transcript):
    for command, expected in re.findall(r"^\\$ (.*)\\n((?:(?!\\$ ).*\\n)*)", transcript, re.MULTILINE):
        done = subprocess.run(f"exec 2>&1; {command}", shell=True, text=True, capture_output=True)
        assert bool(done.returncode) == command.endswith("# fails"), f"{command}\\n{done.stdout}"
        output = iter(" ".join(line.split()) for line in done.stdout.splitlines())
        for line in filter(str.strip, expected.splitlines()):
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert any(re.fullmatch(pattern, each) for each in output), f"{line} is not in\\n{done.stdout}"

import sys, types
sys.modules["example"] = example = types.ModuleType("example")
"""


def steps_of(page):
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        language, options, code = block.groups()
        if title := re.search(r'title="(.*?)"', options):
            yield f"Path({title[1]!r}).write_text({code!r})"
        elif language == "python":
            source = "\n" * text.count("\n", 0, block.start(3)) + code
            yield f"exec(compile({source!r}, {str(page)!r}, 'exec'), vars(example))"
        elif (language, options.strip()) == ("console", "tested"):
            yield f"console({code!r})"


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))], ids=name_of)
def test_the_examples_run(page, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = RUNNER + "\n".join(steps_of(page))
    code, _, err = python("-", input=script, cwd=tmp_path, env=os.environ | {"PATH": path})
    assert code == 0, err


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)", re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []


def test_the_reference_pages_match_the_declarations():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, f"{name_of(path)} is out of date; run `make docs`"
