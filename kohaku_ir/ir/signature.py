"""What marks an op as a way into or out of a module, in whichever dialect."""

from typing import ClassVar

from kohaku_ir.ir.op import Op, op_family
from kohaku_ir.support.errors import KohakuError


@op_family
class Boundary(Op):
    is_state: ClassVar[bool] = False
    """The array passes from one run to the next, and not to or from the caller."""

    key: str
    """The name under which users give or get the array."""

    def check(self) -> None:
        if self.type is None or self.parent is not None:
            raise KohakuError(f"{self.key!r} must have a type and stand at the top level")


class ModuleInput(Boundary):
    __slots__ = ()


class ModuleOutput(Boundary):
    __slots__ = ()
