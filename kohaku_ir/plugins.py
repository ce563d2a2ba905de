"""Finds passes, targets, ops and layouts: importing a plugin's module registers what it defines."""

import functools
from importlib import metadata

from kohaku_ir.errors import KohakuError

GROUP = "kohaku_ir.plugins"


@functools.cache
def load_plugins() -> None:
    entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.value)
    if not entries:
        raise KohakuError("kohaku_ir is not installed, so its passes cannot be found; run `pip install -e .`")
    for entry in entries:
        try:
            entry.load()
        except Exception as error:
            raise KohakuError(f"the plugin {entry.name!r} ({entry.value}) failed to load: {error}") from error
