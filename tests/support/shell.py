"""Runs `kohaku-ir` in this process, for speed, or in its own, where that is the point."""

import contextlib
import io
import shlex
import subprocess
import sys
from typing import NamedTuple

from kohaku_ir.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def kohaku_ir(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(shlex.split(line))
    return Outcome(code, out.getvalue(), err.getvalue())


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)
