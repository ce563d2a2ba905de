"""Ctrl-C gives 130 and no traceback, whatever the command is doing."""

import os
import signal

import pytest
from support.shell import python

AT_IMPORT = """
import runpy, signal, sys

class Interrupter:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
runpy.run_module("kohaku_ir", run_name="__main__")
"""

IN_A_FINALISER = """
import signal
from kohaku_ir.cli.interrupts import handle_interrupts

class Interrupter:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

handle_interrupts()
Interrupter()
print("went on")
"""

AS_A_WORKER_STARTS = """
import os, signal, sys

if any("popen_loky" in word for word in sys.orig_argv):
    signal.raise_signal(signal.SIGINT)
    os.kill(os.getppid(), signal.SIGINT)
"""


def started(*arguments, handler=signal.SIG_DFL, **options):
    return python(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, handler), **options)


# numpy's C code imports datetime, and turns any failure of that into an ImportError.
@pytest.mark.parametrize("module", ["kohaku_ir.cli.interrupts", "typer", "numpy", "datetime"])
def test_while_starting(module):
    assert started("-c", AT_IMPORT.format(module=module), "passes") == (130, "", "")


def test_where_python_cannot_raise():
    assert started("-c", IN_A_FINALISER) == (130, "", "")


def test_while_the_workers_of_a_sweep_start(folder):
    (folder / "sitecustomize.py").write_text(AS_A_WORKER_STARTS)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    line = "-m kohaku_ir sweep model.kir --workers 1"
    assert started(*line.split(), env=os.environ | {"PYTHONPATH": path}) == (130, "", "")


def test_a_job_that_ignores_the_signal_goes_on():
    assert started("-c", IN_A_FINALISER, handler=signal.SIG_IGN) == (0, "went on\n", "")


def test_the_package_offers_its_names_and_folders_on_first_use():
    script = (
        "import kohaku_ir as kir; kir.layouts.Entry; assert 'Builder' in dir(kir);"
        "from kohaku_ir import *; Builder; kir.Biulder"
    )
    assert "module 'kohaku_ir' has no attribute 'Biulder'" in python("-c", script).err
