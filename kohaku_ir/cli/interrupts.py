"""Ctrl-C at the moments when a `KeyboardInterrupt` would not end the command cleanly."""

import os
import signal
import sys
from types import FrameType

_INTERRUPTED = 130


def handle_interrupts() -> None:
    # A job in the background ignores the signal, and must go on doing so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
        sys.unraisablehook = _unraisable


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A library that is being imported may print the exception, swallow it or make another of it."""
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt


def _unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """In a finaliser or in a callback from LLVM, Python would print the exception and carry on."""
    if failure.exc_type is KeyboardInterrupt:
        os._exit(_INTERRUPTED)
    sys.__unraisablehook__(failure)
