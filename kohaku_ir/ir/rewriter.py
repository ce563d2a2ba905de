"""The one way to change a module."""

from collections.abc import Iterable, Iterator
from typing import Any

from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Block, Op, OpT, ops_in, substitute
from kohaku_ir.ir.records import fields_of
from kohaku_ir.support.errors import KohakuError, unknown


class Rewriter:
    """Edits a module and keeps its use lists and version true.

    New ops may be nested, as in `Add(Mul(x, scale), bias)`: operands that are in no module yet
    are inserted first. They take the origin and location of the op that they are placed by.
    """

    def __init__(self, module: BaseModule) -> None:
        self._module = module

    def insert(
        self, op: OpT, *, before: Op | None = None, after: Op | None = None, into: Op | None = None
    ) -> OpT:
        """Place a new op by another, at the end of another's body, or at the end of the module."""
        if not isinstance(op, Op):
            raise KohakuError(f"expected an op, not {op!r:.80}")
        if op._place.block is not None or op._place.erased:
            raise KohakuError(f"{op!r} is or was in a module; insert op.copy(), or use move")
        self._insert_new(op, *self._position(before, after, into), before or after)
        return op

    def extend(self, ops: Iterable[Op]) -> None:
        """Insert each op at the end of the module."""
        module = self._module
        for op in ops:
            # The usual op, new and with its operands in place, needs none of the searching in `insert`.
            operands = op.operands if isinstance(op, Op) and not op.has_body else None
            for used in operands or ():
                if used._place.module is not module:
                    operands = None
            if operands is None or op._place.block is not None or op._place.erased:
                self.insert(op)
                continue
            module.body._link(op, None)
            module.version += 1
            op._place.module = module
            for used in operands:
                used._place.users[op] = None

    def move(
        self, op: Op, *, before: Op | None = None, after: Op | None = None, into: Op | None = None
    ) -> None:
        block, successor = self._position(before, after, into)
        if block.owner in op.nested():
            raise KohakuError(f"{op!r} cannot move into itself")
        if successor is not op:
            self._touch(op)
            self._block_of(op)._unlink(op)
            block._link(op, successor)
            for inner in op.nested():
                self._touch(inner)

    def update(self, op: Op, **changes: Any) -> None:
        """Change fields of an op in place. In a section's body this changes every call of the section."""
        block = self._block_of(op)
        fields = fields_of(op.__class__)
        for field, value in changes.items():
            if field not in fields:
                raise unknown(f"field of {op.name}", field, op.fields)
            converter = fields[field].converter
            changes[field] = converter(value) if callable(converter) else value
        # New operands go in first: if one is refused, the op is still as it was.
        for used in ops_in(tuple([changes[field] for field in op.operand_fields if field in changes])):
            self._insert_new(used, block, op, op)
        self._forget_uses(op)
        for field, value in changes.items():
            object.__setattr__(op, field, value)
        for used in op.operands:
            used._place.users[op] = None
        self._touch(op)
        for user in op._place.users:
            self._touch(user)

    def replace(self, old: Op, new: OpT) -> OpT:
        """Make all users of `old` use `new`, and erase `old` unless `new` is computed from it."""
        block, users = self._block_of(old), old.users
        self._insert_new(new, block, old._place.next, old)
        for user in users:
            if user is not new and old is not new:
                self.replace_operand(user, old, new)
        if old is not new and not old._place.users:
            self.erase(old)
        return new

    def replace_operand(self, user: Op, old: Op, new: Op) -> None:
        """Make one user of `old` use `new`."""
        self.update(user, **{f: substitute(getattr(user, f), {old: new}) for f in user.operand_fields})

    def erase(self, op: Op) -> None:
        """Remove an op and its body. Nothing outside it may still use it."""
        block = self._block_of(op)
        doomed = dict.fromkeys(op.nested())
        for inner in doomed:
            for user in inner._place.users:
                if user not in doomed:
                    raise KohakuError(f"cannot erase {inner!r}: {user!r} still uses it")
        self._touch(op)
        block._unlink(op)
        for inner in doomed:
            self._forget_uses(inner)
            inner._place.erased, inner._place.module = True, None

    def missing(self, root: Op) -> list[Op]:
        """`root` and the ops behind it that are in no module yet, operands first."""
        if not isinstance(root, Op):
            raise KohakuError(f"expected an op, not {root!r:.80}")
        if root._place.module is self._module:
            return []
        if root._place.block is None and not (root.has_body or root._place.erased):
            for used in root.operands:
                if used._place.module is not self._module:
                    break
            else:
                return [root]
        ordered: list[Op] = []
        seen: set[Op] = set()
        stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter([root]))]
        while stack:
            for op in stack[-1][1]:
                place = op._place
                if place.erased or place.module not in (None, self._module):
                    self._block_of(op)
                if place.block is None and op not in seen:
                    seen.add(op)
                    stack.append((op, (used for inner in op.nested() for used in inner.operands)))
                    break
            else:
                finished = stack.pop()[0]
                if finished is not None:
                    ordered.append(finished)
        return ordered

    def _block_of(self, op: Op) -> Block:
        if not isinstance(op, Op):
            raise KohakuError(f"expected an op, not {op!r:.80}")
        if op._place.module is not self._module or op._place.block is None:
            raise KohakuError(f"{op!r} {'was erased' if op._place.erased else 'is not in this module'}")
        return op._place.block

    def _position(self, before: Op | None, after: Op | None, into: Op | None) -> tuple[Block, Op | None]:
        if before is not None:
            return self._block_of(before), before
        if after is not None:
            return self._block_of(after), after._place.next
        if into is not None:
            self._block_of(into)
            return into.body, None
        return self._module.body, None

    def _insert_new(self, root: Op, block: Block, successor: Op | None, source: Op | None) -> None:
        for op in self.missing(root):
            block._link(op, successor)
            for inner in op.nested():
                inner._place.module = self._module
                for used in inner.operands:
                    used._place.users[inner] = None
            if source is not None:
                object.__setattr__(op, "origin", op.origin or source.origin)
                object.__setattr__(op, "location", op.location or source.location)
            inferred = op._place.inferred
            self._touch(op)
            op._place.inferred = inferred

    def _forget_uses(self, op: Op) -> None:
        for used in op.operands:
            used._place.users.pop(op, None)

    def _touch(self, op: Op) -> None:
        """Have the verifier look again at an op, at all that enclose it, and at the users of those."""
        self._module.version += 1
        place = op._place
        place.checked = place.inferred = False
        if not op.has_body and place.block is self._module.body:
            return
        stale = [op.parent, *op._place.users] if op.has_body else [op.parent]
        while stale:
            outer = stale.pop()
            # Whatever encloses an unchecked op is unchecked already.
            if outer is not None and outer._place.checked:
                outer._place.checked = outer._place.inferred = False
                stale.append(outer.parent)
                if outer.has_body:
                    stale += outer._place.users
