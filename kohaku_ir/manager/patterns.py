"""Rewrite rules: a pattern of ops, and a function that gives what replaces it."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op, op_class
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError, unknown

_FIRINGS_PER_OP = 20


@attrs.frozen
class Decline:
    """Why a rule leaves an op alone. A rule's function may return one."""

    reason: str


@attrs.define
class _Found:
    names: dict[str, Op] = attrs.Factory(dict)
    ops: list[Op] = attrs.Factory(list)


@attrs.frozen
class Pattern:
    """An op and, in turn, its operands. Make one with `match`."""

    kind: type[Op]
    operands: tuple["Pattern | str", ...]
    fields: Mapping[str, Any]
    bind: str | None
    only_use: bool
    commutes: bool

    def names(self) -> list[str]:
        inner = [[part] if isinstance(part, str) else part.names() for part in self.operands]
        return [name for names in [[self.bind] if self.bind else [], *inner] for name in names]

    def mismatch(self, op: Op) -> str | None:
        """Why the op itself, its operands aside, does not fit."""
        if not isinstance(op, self.kind):
            return f"is {op.name}, not {getattr(self.kind, 'name', self.kind.__name__)}"
        if self.only_use and len(op._place.users) > 1:
            return f"has {len(op._place.users)} users, not one"
        for field, wanted in self.fields.items():
            value = getattr(op, field)
            if not (wanted(value) if callable(wanted) else value == wanted):
                return f"has {field}={value!r}, " + (
                    "which fails the test" if callable(wanted) else f"not {wanted!r}"
                )
        if self.operands and len(self.operands) != len(op.operands):
            return f"has {len(op.operands)} operands, not {len(self.operands)}"
        return None


def match(
    kind: type[Op] | str,
    /,
    *operands: Pattern | str,
    bind: str | None = None,
    only_use: bool = False,
    commutes: bool = False,
    **fields: Any,
) -> Pattern:
    """An op of a class or name. Each operand is a pattern, or a name for whatever op is there.

    `bind` names this op, `only_use` demands that nothing else uses it, and `commutes` also tries the
    operands in reverse. Other keywords give a field's value, or a function that tests it.
    """
    cls = op_class(kind) if isinstance(kind, str) else kind
    for field in fields:
        if not hasattr(cls, field):
            raise unknown(f"field of {cls.__name__}:", field, cls.fields)
    return Pattern(cls, operands, fields, bind, only_use, commutes)


_Goal = tuple[Pattern | str, Op, str]


def _search(root: Pattern, op: Op) -> _Found | Decline:
    """The first way in which the pattern fits, or the reason from the attempt that got furthest."""
    furthest, reason = -1, ""
    attempts: list[tuple[list[_Goal], _Found]] = [([(root, op, "it")], _Found())]
    while attempts:
        goals, found = attempts.pop()
        while goals:
            pattern, op, path = goals.pop()
            name = pattern if isinstance(pattern, str) else pattern.bind
            fault = None if isinstance(pattern, str) else pattern.mismatch(op)
            if name is not None and found.names.setdefault(name, op) is not op:
                fault = fault or f"is not the op already named {name!r}"
            if fault is not None:
                progress = 2 * len(found.ops) + (isinstance(pattern, str) or isinstance(op, pattern.kind))
                if progress > furthest:
                    furthest, reason = progress, f"{path} {fault}"
                break
            if isinstance(pattern, Pattern):
                found.ops.append(op)
                used = [(value, f"operand {at} of {path}") for at, value in enumerate(op.operands)]
                if pattern.commutes:
                    other = _Found(dict(found.names), list(found.ops))
                    attempts.append((goals + _goals(pattern, used[::-1]), other))
                goals += _goals(pattern, used)
        else:
            return found
    return Decline(reason.replace(" of it ", " "))


def _goals(pattern: Pattern, used: list[tuple[Op, str]]) -> list[_Goal]:
    return [(part, *value) for part, value in zip(pattern.operands, used, strict=False)][::-1]


class Rule:
    """A pattern with its function. Make one with `@rule(pattern)`."""

    def __init__(self, pattern: Pattern, function: Callable[..., Op | Decline | None]) -> None:
        self.pattern, self.function, self.name = pattern, function, function.__name__
        self._parameters = list(inspect.signature(function).parameters)
        for parameter in self._parameters:
            if parameter not in ("op", *pattern.names()):
                raise unknown(f"parameter of rule {self.name!r}:", parameter, {"op", *pattern.names()})

    def explain(self, module: Module) -> list[tuple[Op, str]]:
        """For each op of the pattern's kind, why the rule does not fire there, or "it fires"."""
        outcomes = [(op, self._attempt(op)) for op in module.walk(self.pattern.kind)]
        return [
            (op, outcome.reason if isinstance(outcome, Decline) else "it fires") for op, outcome in outcomes
        ]

    def _attempt(self, op: Op) -> tuple[Op, list[Op]] | Decline:
        """The replacement and the ops that matched."""
        found = _search(self.pattern, op)
        if isinstance(found, Decline):
            return found
        result = self.function(**{name: found.names.get(name, op) for name in self._parameters})
        if result is None or result is op:
            return Decline("it matches, but the function gave no replacement")
        if not isinstance(result, Op | Decline):
            raise KohakuError(f"rule {self.name!r} must return an op, a Decline or None, not {result!r:.80}")
        return result if isinstance(result, Decline) else (result, found.ops)


def rule(pattern: Pattern) -> Callable[[Callable[..., Op | Decline | None]], Rule]:
    """Make a rule of a function whose parameters are names from the pattern, or `op` for its root."""
    if not isinstance(pattern, Pattern):
        raise KohakuError('rule takes a pattern: write @rule(match("tensor.neg", "x"))')
    return lambda function: Rule(pattern, function)


def apply_rules(module: Module, ctx: Context, rules: Sequence[Rule]) -> Counter[str]:
    """Apply rules until none fires, and count the firings. Matched ops that are left unused are erased."""
    fired: Counter[str] = Counter()
    by_class: dict[type[Op], list[Rule]] = {}
    pending = dict.fromkeys(reversed(list(module.walk())))
    budget = _FIRINGS_PER_OP * len(pending) + 100
    reach = max((_depth(each.pattern) for each in rules), default=0)
    while pending:
        op = pending.popitem()[0]
        if op.__class__ not in by_class:
            by_class[op.__class__] = [each for each in rules if isinstance(op, each.pattern.kind)]
        for each in () if op._place.erased else by_class[op.__class__]:
            outcome = each._attempt(op)
            if not isinstance(outcome, Decline):
                pending.update(dict.fromkeys(reversed(_replace(ctx, op, *outcome, reach))))
                fired[each.name] += 1
                if fired.total() > budget:
                    busiest = ", ".join(f"{name} ({count} times)" for name, count in fired.most_common(3))
                    raise KohakuError(f"the rules never stop firing: {busiest}; one undoes or feeds another")
                break
    return fired


def _depth(pattern: Pattern | str) -> int:
    return 0 if isinstance(pattern, str) else 1 + max(map(_depth, pattern.operands), default=0)


def _replace(ctx: Context, old: Op, new: Op, matched: list[Op], reach: int) -> list[Op]:
    """Replace, and give the ops at which a rule may now fire."""
    changed = [*ctx.rewriter.missing(new), *old.users]
    ctx.rewriter.replace(old, new)
    for op in matched[1:]:
        if not (op._place.erased or op._place.users or op.has_body or isinstance(op, Boundary)):
            ctx.rewriter.erase(op)
    # A value that is down to one user may now satisfy `only_use`.
    changed += [used for op in matched for used in op.operands if len(used._place.users) == 1]
    found = dict.fromkeys(changed)
    for _ in range(reach - 1):
        changed = [user for op in changed for user in op._place.users if user not in found]
        found.update(dict.fromkeys(changed))
    return list(found)


class RewritePass(Pass):
    """A pass that applies `rules` until none fires. With `explain`, it then says why each did not."""

    rules: ClassVar[Sequence[Rule]] = ()
    explain: bool = attrs.field(default=False, kw_only=True)

    def run(self, module: Module, ctx: Context) -> None:
        fired = apply_rules(module, ctx, self.rules)
        for each in self.rules if self.explain else ():
            print(f"rule {each.name} fired {fired[each.name]} time(s)", file=sys.stderr)
            for op, reason in each.explain(module):
                print(f"  not at {describe(op)}: {reason}", file=sys.stderr)
