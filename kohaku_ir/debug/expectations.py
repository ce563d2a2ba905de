"""Pass tests as `.kir` files, whose comments name a pipeline and say what must come of it."""

import os
import re
from pathlib import Path

from kohaku_ir.debug.directives import Directive, machine_of, read_directives, setting
from kohaku_ir.debug.numbers import CheckNumbers
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import load_module
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.files import read_text, write_files
from kohaku_ir.text.parser import split_lines

_CHECKS = ("check", "check-next", "check-not")
_KEYS = ("pipeline", "machine", "dram-latency", "precision", "run", "error", *_CHECKS)


class ExpectationError(KohakuError, AssertionError):
    """A file's expectations do not hold."""


def check_file(path: str | os.PathLike[str], *, update: bool = False) -> None:
    """Run the pipeline that a `.kir` file names, and raise `ExpectationError` unless all it expects holds.

    With `update`, its checks are replaced by the whole of the present output instead.
    """
    path = Path(path)
    text = read_text(path)
    directives = read_directives(text)
    for directive in directives:
        if directive.key.startswith("check") and directive.key not in _KEYS:
            raise KohakuError(f"{path}:{directive.line}: {unknown('directive', directive.key, _KEYS)}")
    errors = [directive for directive in directives if directive.key == "error"]
    checks = [directive for directive in directives if directive.key in _CHECKS]
    instruments = _number_check(directives, path)
    if not (errors or checks or instruments or update):
        raise ExpectationError(f"{path} expects nothing; add a '// check:', '// error:' or '// run:' line")

    pipeline, machine = Pipeline(setting(directives, "pipeline") or ()), machine_of(directives)
    precision = setting(directives, "precision") or "high"
    try:
        output = str(pipeline.run(load_module(path), machine, instruments=instruments, precision=precision))
    except KohakuError as error:
        _match_errors(errors, error, path)
        return
    if errors:
        raise ExpectationError(
            f"{path}:{errors[0].line}: expected the error {errors[0].text!r}, but got none"
        )
    if update:
        write_files({path: _with_new_checks(text, checks, output).encode()})
    else:
        _match_checks(checks, output, path)


def _number_check(directives: list[Directive], path: Path) -> list[CheckNumbers]:
    tolerance = setting(directives, "run")
    if tolerance is None:
        return []
    try:
        return [CheckNumbers(tolerance=float(tolerance or 1e-4))]
    except ValueError:
        raise KohakuError(
            f"{path}: '// run:' takes a tolerance such as 1e-4, not {tolerance!r:.40}"
        ) from None


def _matches(directive: Directive, text: str, path: Path) -> bool:
    """Whether the text holds the directive's, in which `{{...}}` is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", directive.text)
    pattern = "".join(f"(?:{part})" if at % 2 else re.escape(part) for at, part in enumerate(parts))
    try:
        return re.search(pattern, text) is not None
    except re.error as error:
        raise KohakuError(f"{path}:{directive.line}: bad regular expression: {error}") from None


def _match_errors(expected: list[Directive], error: KohakuError, path: Path) -> None:
    if not expected:
        raise ExpectationError(f"{path}: unexpected error: {error}") from error
    # A parse error quotes its line, comment and all, which must not satisfy the expectation.
    message = re.sub(r"//\s*error:.*", "", str(error))
    for directive in expected:
        place = f"{path}:{directive.line}:"
        if not _matches(directive, message, path) or (directive.trailing and place not in message):
            where = " on this line" if directive.trailing else ""
            raise ExpectationError(f"{place} expected the error {directive.text!r}{where}, but got: {error}")


def _match_checks(checks: list[Directive], output: str, path: Path) -> None:
    lines = output.splitlines()

    def fail(directive: Directive, problem: str) -> ExpectationError:
        return ExpectationError(
            f"{path}:{directive.line}: {directive.text!r} {problem}. The output:\n{output}"
        )

    at = 0
    forbidden: list[Directive] = []
    for directive in [*checks, None]:
        if directive is not None and directive.key == "check-not":
            forbidden.append(directive)
            continue
        found = len(lines)
        if directive is not None:
            candidates = range(at, min(at + 1, len(lines)) if directive.key == "check-next" else len(lines))
            found = next((index for index in candidates if _matches(directive, lines[index], path)), -1)
            if found < 0:
                where = "on" if directive.key == "check-next" else "on or after"
                raise fail(directive, f"is not {where} line {at + 1} of the output")
        for absent in forbidden:
            for index in range(at, found):
                if _matches(absent, lines[index], path):
                    raise fail(absent, f"must not appear, but is on line {index + 1} of the output")
        at, forbidden = found + 1, []


def _with_new_checks(text: str, checks: list[Directive], output: str) -> str:
    old = {directive.line: directive for directive in checks}
    kept = [
        line[: line.rindex("//", 0, line.index(old[number].key + ":"))].rstrip() if number in old else line
        for number, line in enumerate(split_lines(text), 1)
        if number not in old or old[number].trailing
    ]
    first, *rest = output.replace("{{", r"{{\{\{}}").splitlines()
    new = [f"// check: {first}", *(f"// check-next: {line}" for line in rest), "// check-not: {{.}}"]
    return "\n".join(["\n".join(kept).rstrip(), "", *new, ""])
