"""A graph IR, pass manager and back ends for the KohakuTPU accelerator."""

# The names are those of `api`. They load on first use, so that `kohaku-ir` can take charge of Ctrl-C
# before anything slow is imported, `typing` included.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from kohaku_ir.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module, util

        if name.isidentifier() and not name.startswith("_") and util.find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        api = import_module(f"{__name__}.api")
        globals().update({each: getattr(api, each) for each in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
