"""Ops, and the one declaration from which checking, printing, parsing and drawing follow.

An op is also the value that it defines: an operand is simply another op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import attrs

from kohaku_ir.ir.records import fields_of, register
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.plugins import load_plugins

OpT = TypeVar("OpT", bound="Op")

OPS: dict[str, type[Op]] = {}


def operand(*, default: Any = attrs.NOTHING, converter: Callable[[Any], Any] | None = None) -> Any:
    """A field that refers to other ops: one, a tuple of them, or records that hold some."""
    return attrs.field(default=default, converter=converter, metadata={"operand": True})


class Place:
    """Where an op stands and who uses it. Only `Block` and the rewriter change this."""

    __slots__ = (
        "block",
        "body",
        "checked",
        "digest",
        "erased",
        "inferred",
        "module",
        "next",
        "previous",
        "users",
    )

    def __init__(self) -> None:
        self.block: Block | None = None
        self.body: Block | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self.module: Any = None
        """The module that it is in. Ops know nothing of modules, hence the type."""
        self.users: dict[Op, None] = {}
        self.checked = False
        self.digest: str | None = None
        """Of the text of its body, for whoever keeps results by it. It holds while `checked` does."""
        self.inferred = False
        """Whether `infer` gave the op's type, and no field of it or of an operand has changed since."""
        self.erased = False


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(attrs.field, operand))
def op_family(cls: type[OpT]) -> type[OpT]:
    """Declare a base class of ops, with the fields that they share."""
    return attrs.frozen(cls, eq=False, repr=False)


@op_family
class Op:
    """The base of all ops. Fields are read-only; a `Rewriter` changes them."""

    name: ClassVar[str]
    fields: ClassVar[tuple[str, ...]] = ()
    """The declared fields, in order."""
    operand_fields: ClassVar[tuple[str, ...]] = ()
    has_body: ClassVar[bool] = False
    trusted_in_fields: ClassVar[bool] = True  # an operand is verified where it stands
    since: ClassVar[int] = 1
    """The first version of the text form that has this op."""
    wraps_lines: ClassVar[bool] = False
    """A module that has such an op is printed with its long lines broken."""
    prefix: ClassVar[str | None] = None
    """What the text calls such values; by default the name without its dialect."""

    type: TensorType | None = attrs.field(default=None, kw_only=True)
    origin: str = attrs.field(default="", kw_only=True)
    """The layer of the user's model that this op came from."""
    location: str = attrs.field(default="", kw_only=True)
    """`file:line` of the text or Python that made it. It is not printed."""
    _place: Place = attrs.field(init=False, factory=Place)

    def __attrs_post_init__(self) -> None:
        if self.has_body:
            self._place.body = Block(self)
        if self.type is None:
            object.__setattr__(self, "type", self.infer())
            self._place.inferred = not self.has_body

    def infer(self) -> TensorType | None:
        """The result's shape and dtype, if the fields decide them. Raises `KohakuError` on a mismatch."""
        return None

    def check(self) -> None:
        """Raise `KohakuError` unless the op is well formed where it stands."""

    def graph_edges(self) -> Iterable[tuple[Op, Op, str]]:
        """What it adds to `module.graph`, as (from, to, kind). By default a body runs in order."""
        previous = self
        for op in self.body if self.has_body else ():
            yield previous, op, "order"
            previous = op
            while previous.has_body and previous.body.last is not None:
                previous = previous.body.last

    @property
    def tensor_type(self) -> TensorType:
        if self.type is None:
            raise KohakuError(f"{self.name} does not give a tensor")
        return self.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor_type.shape

    @property
    def operands(self) -> list[Op]:
        """Every op that this one refers to, in field order, with repeats."""
        found: list[Op] = []
        for field in self.operand_fields:
            value = getattr(self, field)
            if isinstance(value, Op):
                found.append(value)
            else:
                _collect_ops(value, found)
        return found

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields that are not operands."""
        return {field: getattr(self, field) for field in self.fields if field not in self.operand_fields}

    @property
    def users(self) -> list[Op]:
        return list(self._place.users)

    @property
    def user_count(self) -> int:
        return len(self._place.users)

    @property
    def body(self) -> Block:
        if self._place.body is None:
            raise KohakuError(f"{self.name} has no body")
        return self._place.body

    @property
    def parent(self) -> Op | None:
        """The op whose body holds this one."""
        block = self._place.block
        return None if block is None else block.owner

    def enclosing(self, kind: type[OpT]) -> OpT | None:  # type: ignore[valid-type]
        """The nearest op of that class around this one."""
        outer = self.parent
        while outer is not None and not isinstance(outer, kind):
            outer = outer.parent
        return cast("OpT | None", outer)

    def nested(self) -> list[Op]:
        """This op and all inside it, in the order of the text."""
        return flatten([self]) if self.has_body else [self]

    def copy(self, replacements: Mapping[Op, Op] | None = None, **changes: Any) -> Self:
        """A detached copy, body included, that refers to `replacements[op]` in place of each such op."""
        copies = dict(replacements or {})
        for op in self.nested():
            fields = {field: getattr(op, field) for field in (*op.fields, "type", "origin", "location")}
            for field in op.operand_fields:
                fields[field] = substitute(fields[field], copies)
            twin = op.__class__(**(fields | changes if op is self else fields))
            if op is self:
                root = twin
            else:
                copies[op.parent].body.append(twin)  # type: ignore[index]
            copies[op] = twin
        return root  # type: ignore[return-value]

    def __repr__(self) -> str:
        parts = [self.name, str(self.type or ""), f"from {self.origin!r}" if self.origin else ""]
        return f"<{' '.join(filter(None, parts))}>"


class Block:
    """A sequence of ops: a module's top level or an op's body."""

    __slots__ = ("first", "last", "owner")

    def __init__(self, owner: Op | None) -> None:
        self.owner = owner
        self.first: Op | None = None
        self.last: Op | None = None

    def __iter__(self) -> Iterator[Op]:
        op = self.first
        while op is not None:
            yield op
            op = op._place.next

    def append(self, op: OpT) -> OpT:
        """Add to the body of an op that is still being built."""
        if self.owner is None or self.owner._place.module is not None or op._place.block is not None:
            raise KohakuError("ops that are in a module are edited through its rewriter")
        self._link(op, None)
        return op

    def _link(self, op: Op, before: Op | None) -> None:
        previous = self.last if before is None else before._place.previous
        place = op._place
        place.block, place.previous, place.next = self, previous, before
        if previous is None:
            self.first = op
        else:
            previous._place.next = op
        if before is None:
            self.last = op
        else:
            before._place.previous = op

    def _unlink(self, op: Op) -> None:
        place = op._place
        left, right = place.previous, place.next
        place.block = place.previous = place.next = None
        if left is None:
            self.first = right
        else:
            left._place.next = right
        if right is None:
            self.last = left
        else:
            right._place.previous = left


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(attrs.field, operand))
def op(name: str) -> Callable[[type[OpT]], type[OpT]]:
    """Declare an op. Its annotated fields are all that generic code needs to know about it."""

    def declare(cls: type[OpT]) -> type[OpT]:
        declared = op_family(cls)
        own = fields_of(declared).values()
        common = fields_of(Op)
        declared.name = name
        declared.fields = tuple(field.name for field in own if field.name not in common)
        declared.operand_fields = tuple(field.name for field in own if field.metadata.get("operand"))
        register(OPS, "op", name, declared)
        return declared

    return declare


def op_class(name: str) -> type[Op]:
    if name not in OPS:
        load_plugins()
        if name not in OPS:
            raise unknown("op", name, OPS)
    return OPS[name]


def flatten(ops: Iterable[Op]) -> list[Op]:
    """The ops and all inside them, in the order of the text."""
    found: list[Op] = []
    for root in ops:
        found.append(root)
        waiting = [root.body.first] if root.has_body else []
        while waiting:
            current = waiting.pop()
            while current is not None:
                found.append(current)
                place = current._place
                current = place.next
                if place.body is not None:
                    waiting.append(current)
                    current = place.body.first
    return found


def ops_in(value: Any) -> list[Op]:
    """The ops in a field's value, in order."""
    found: list[Op] = []
    _collect_ops(value, found)
    return found


def _collect_ops(value: Any, found: list[Op]) -> None:
    if isinstance(value, Op):
        found.append(value)
    elif type(value) is tuple:
        for item in value:
            if type(item) is not int:
                _collect_ops(item, found)
    else:
        for field in getattr(value, "__attrs_attrs__", ()):
            if type(item := getattr(value, field.name)) is not int:
                _collect_ops(item, found)


def substitute(value: Any, replacements: Mapping[Op, Any]) -> Any:
    """A field's value with each op in it exchanged for its replacement, if it has one."""
    if isinstance(value, Op):
        return replacements.get(value, value)
    if type(value) is tuple:
        return tuple([substitute(item, replacements) for item in value])
    fields = getattr(value, "__attrs_attrs__", None)
    if fields is None:
        return value
    return type(value)(**{f.name: substitute(getattr(value, f.name), replacements) for f in fields})
