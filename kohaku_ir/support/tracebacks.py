"""Where in a user's code an exception arose."""

import sysconfig
import traceback
from pathlib import PurePath
from types import FrameType

_FRAMEWORK = "kohaku_ir"


def user_line(error: BaseException, module: str = "") -> str:
    """`file:line` of the deepest frame outside libraries, or "" if there is none.

    `module` names the code that was called. Its package is the user's even if it is installed.
    """
    called = {module.partition(".")[0]} - {"", _FRAMEWORK}
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_generated(frame) and (_package(frame) in called or not _is_library(frame))
    ]
    return places[-1] if places else ""


def own_line(error: BaseException) -> str:
    """The deepest `file:line` in this package, for an exception in which no user's code had a part."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _package(frame) == _FRAMEWORK]
    return places[-1] if places else ""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_generated(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(("<attrs ", "<frozen "))


def _is_library(frame: FrameType) -> bool:
    path = PurePath(frame.f_code.co_filename)
    return (
        _package(frame) == _FRAMEWORK
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.suffix in (".pyx", ".pxd")  # compiled modules, such as numpy.random, name their sources
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )
