"""The `kohaku-ir` command. Each subcommand is a function in a file of its own, listed in `COMMANDS`."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from kohaku_ir.cli.compile import compile
from kohaku_ir.cli.demo import demo
from kohaku_ir.cli.diff import diff
from kohaku_ir.cli.dot import dot
from kohaku_ir.cli.opt import opt
from kohaku_ir.cli.options import spread_groups
from kohaku_ir.cli.passes import passes
from kohaku_ir.cli.replay import replay
from kohaku_ir.cli.report import report
from kohaku_ir.cli.run import run
from kohaku_ir.cli.sweep import sweep
from kohaku_ir.debug import ExpectationError, NumbersChanged
from kohaku_ir.ir.diagnostics import VerifyError
from kohaku_ir.manager.running import PassError
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.overwriting import guarding_inputs

COMMANDS: list[Callable[..., None]] = [demo, run, compile, opt, dot, report, diff, replay, sweep, passes]

_EXIT_CODES = {NumbersChanged: 4, ExpectationError: 4, VerifyError: 3, PassError: 3, KohakuError: 1}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata  # slow to import

        print(f"kohaku-ir {metadata.version('kohaku_ir')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile models for the KohakuTPU accelerator, run them on its simulator, and see what passes do.

    \b
    Examples:
      kohaku-ir demo
      kohaku-ir run model.onnx --input x=image.npy
      kohaku-ir opt model.onnx --stop-after assign-layouts
      kohaku-ir dot model.onnx --lowered -o model.svg

    Exit codes: 0 success, 1 bad input, 2 bad usage, 3 a pass or the verifier failed, 4 numbers or
    expectations differ, 130 interrupted.
    """


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run_command(arguments: Sequence[str] | None) -> int:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for command in COMMANDS:
        app.command()(spread_groups(command))
    try:
        with warnings.catch_warnings(), guarding_inputs():
            warnings.showwarning = _show_warning
            app(args=arguments, prog_name="kohaku-ir")
    except SystemExit as stop:
        return _flushed(int(stop.code or 0))
    except KohakuError as error:
        prefix = "" if isinstance(error, VerifyError) else "error: "
        print(f"{prefix}{error}", *getattr(error, "__notes__", ()), sep="\n  ", file=sys.stderr)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    except (OSError, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        return _flushed(1)
    return 0


def _flushed(code: int) -> int:
    """The exit code once the output has left, which a closed pipe or a full disk may prevent."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if code == 0 and not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr)
        return code or 1
    return code
