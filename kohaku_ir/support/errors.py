"""The one family of errors and warnings that users can cause."""

import difflib
from collections.abc import Iterable

from kohaku_ir.support.tracebacks import own_line, user_line


class KohakuError(Exception):
    """Something a user can put right: a bad model, input, option or program."""


class UnknownKeyError(KohakuError, KeyError):
    """What a mapping of ours raises, so that `get` and `in` work."""

    __str__ = KohakuError.__str__


class KohakuWarning(UserWarning):
    """The result was produced, but may be less accurate than expected."""


def unknown(kind: str, name: object, known: Iterable[str]) -> KohakuError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:200], names, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return KohakuError(f"unknown {kind} {name!r:.200}; {hint}Known: {listed or 'none'}")


def describe_exception(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    if isinstance(error, KohakuError | SyntaxError):
        return str(error)
    place = user_line(error) or own_line(error)
    return f"{type(error).__name__}: {error}" + (f" (at {place})" if place else "")
