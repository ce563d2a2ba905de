"""Finds passes, targets, ops and layouts: importing a plugin's module registers what it defines."""

import functools
import sys
from importlib import import_module, machinery, util
from pathlib import Path

from kohaku_ir.support.errors import KohakuError, describe_exception
from kohaku_ir.support.files import require_readable

GROUP = "kohaku_ir.plugins"
BUILT_IN = "kohaku_ir."


@functools.cache
def load_plugins(prefix: str = "") -> None:
    """Import the plugins, or those whose modules' names start with `prefix`."""
    from importlib import metadata  # slow to import

    entries = sorted(
        metadata.entry_points(group=GROUP),
        key=lambda entry: (not entry.module.startswith(BUILT_IN), entry.module),
    )
    if not entries:
        raise KohakuError("kohaku_ir is not installed, so its passes cannot be found; run `pip install -e .`")
    for entry in entries:
        try:
            if entry.module.startswith(prefix):
                import_module(entry.module)
        except Exception as error:
            raise KohakuError(
                f"the plugin {entry.name!r} ({entry.value}) failed to load: {describe_exception(error)}"
            ) from error


def loaded_files() -> tuple[Path, ...]:
    """What `load_file` has imported, in order."""
    return tuple(
        Path(name[1:-1]) for name in [*sys.modules] if name.startswith("<") and name.lower().endswith(".py>")
    )


def load_file(path: Path) -> None:
    """Import a Python file for what it registers, under a name that no installed module has."""
    require_readable(path)
    name = f"<{path.resolve()}>"
    spec = util.spec_from_file_location(name, path, loader=machinery.SourceFileLoader(name, str(path)))
    if path.suffix.lower() != ".py" or spec is None or spec.loader is None:
        raise KohakuError(f"cannot load {path}: its name must end in .py")
    sys.modules[name] = module = util.module_from_spec(spec)
    # As for a script, the files beside it can be imported; but they come last, so they hide nothing.
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]  # or a sweep's workers would load it too
        raise KohakuError(f"cannot load {path}: {describe_exception(error)}") from error
