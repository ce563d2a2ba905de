"""Each folder here is named after a pass, and each `.kir` file in it says what the pass must do."""

from pathlib import Path

import pytest

import kohaku_ir as kir
from kohaku_ir import debug
from kohaku_ir.cli import catalogue
from kohaku_ir.debug.directives import read_directives, setting
from kohaku_ir.support.plugins import BUILT_IN

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*/*.kir"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_file(path):
    pipeline = kir.Pipeline(setting(read_directives(path.read_text("utf-8")), "pipeline"))
    assert path.parent.name in [step.name for step in pipeline]
    debug.check_file(path)


def test_every_built_in_pass_has_a_file():
    built_in = {entry.name for entry in catalogue.pass_entries() if entry.module.startswith(BUILT_IN)}
    assert {path.parent.name for path in FILES} == built_in
