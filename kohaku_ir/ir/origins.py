"""What the name of a layer tells: its place among the model's modules, and its part of a training step."""

from typing import NamedTuple

from kohaku_ir.ir.op import OPS

PARTS = ("forward", "backward", "update")
UNNAMED = "(unnamed)"
_UPDATE, _OPTIMIZER = " (update)", "optimizer"


class ModulePath(NamedTuple):
    part: str
    names: tuple[str, ...]
    """From the outermost module in. The updates of all parameters are within the optimizer."""

    def cut(self, depth: int) -> "ModulePath":
        return ModulePath(self.part, self.names[:depth])

    def holds(self, other: "ModulePath") -> bool:
        return other.cut(len(self.names)) == self

    def __str__(self) -> str:
        if self.part == "update":
            return ".".join(self.names[1:] or self.names) + _UPDATE
        return ".".join((*self.names, "grad") if self.part == "backward" else self.names)


def path_of(origin: str) -> ModulePath:
    if origin.endswith(_UPDATE):
        name = origin.removesuffix(_UPDATE)
        return ModulePath("update", (_OPTIMIZER, *(name.split(".") if name != _OPTIMIZER else ())))
    # The call of an op without a layer is named after the op, whose dialect is no module.
    names = (origin,) if origin in OPS else tuple(origin.split(".")) if origin else ()
    return ModulePath("backward", names[:-1]) if names[-1:] == ("grad",) else ModulePath("forward", names)


def part_of(origin: str) -> str:
    return path_of(origin).part
