"""Follows a module's calls in order: each stays within its tensors, and reads only words that hold data."""

import bisect
import functools
import itertools
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.dialects.choreo.guards import every_selection
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.ir.diagnostics import Diagnostic, VerifyError, refuse
from kohaku_ir.ir.layout import Layout, LayoutError, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.module import Module
from kohaku_ir.safety.proof.faults import limits_blamed_on, qualified, remark, title
from kohaku_ir.safety.proof.sections import Body, Sharing, body_of
from kohaku_ir.safety.proof.tensors import Effect, touched_words
from kohaku_ir.safety.proof.words import Reach, Words, words_of
from kohaku_ir.support.garbage import without_collections
from kohaku_ir.support.integers import ceil_div

_ROUNDS_SEARCHED = 20_000


@without_collections()
def prove(module: Module, machine: Machine | None) -> None:
    """Raise `VerifyError` unless every schedule of every call ends, and gives the same result."""
    for calls in every_selection(list(invocations(module))):
        _follow(module, calls)
    for op in module.body:
        if isinstance(op, choreo.Section):
            body = body_of(op)
            if not op.user_count:
                _effects(op, body, body.sharing([(param, 0) for param in op.params]))
            if machine is not None:
                _check_capacity(op, body, machine)


def _follow(module: Module, calls: list[Invocation]) -> None:
    memory = _Memory([op for op in module.body if isinstance(op, choreo.Tensor)])
    for invocation in calls:
        body = body_of(invocation.section)
        try:
            _check_bindings(invocation, body, memory.sizes)
            memory.apply(invocation, _effects(invocation.section, body, body.sharing(invocation.bindings)))
        except VerifyError as error:
            raise _in_iteration(error, invocation) from None
    for op in module.body:
        if isinstance(op, choreo.Output):
            memory.check_output(op)


def _in_iteration(error: VerifyError, at: Invocation) -> VerifyError:
    if not at.iteration:
        return error
    when = f"in iteration {', '.join(map(str, at.iteration))}" + (f" ({at.origin})" if at.origin else "")
    return qualified(error, when)


def _effects(section: choreo.Section, body: Body, sharing: Sharing) -> dict[int, Effect]:
    with limits_blamed_on(section):
        return body.effects(section, sharing)


def _check_capacity(section: choreo.Section, body: Body, machine: Machine) -> None:
    room = {choreo.cluster_site(index): machine.acc_subtiles for index in range(len(machine.clusters))}
    room |= {choreo.core_site(index): machine.core_l1_words for index in range(len(machine.cores))}
    for site, (tiles, step) in body.acquires.items():
        if tiles > room.get(site, tiles):
            message = f"it takes {tiles} tiles, but {site} of the machine {machine.name!r} has {room[site]}"
            raise refuse(section.nested()[step], "accumulator-overflow", message, "compute smaller tiles")


def _check_bindings(invocation: Invocation, body: Body, sizes: dict[choreo.Tensor, int]) -> None:
    for (tensor, base), reaches in zip(invocation.bindings, body.reaches, strict=True):
        words = sizes[tensor]
        for reach in reaches:
            if base + reach.first < 0 or base + reach.last >= words:
                word = reach.first if base + reach.first < 0 else reach.last
                message = f"word {base + word} is outside {title(tensor)}, which has {words}"
                raise _error("out-of-tensor", message, invocation, reach, word, "reaches it")
            if reach.writes and tensor.role in ("input", "constant"):
                message = f"{title(tensor)} is {tensor.role} data, which is never written"
                raise _error("read-only", message, invocation, reach, reach.first, "writes it")
    for step, param, first, last in body.elements:
        tensor, base = invocation.bindings[param]
        if first + base < 0 or last + base >= tensor.tensor_type.size:
            message = f"it reads elements {first + base} to {last + base} of {title(tensor)}, a {tensor.type}"
            raise refuse(invocation.section.nested()[step], "out-of-tensor", message)
        if tensor.role != "input" and isinstance(loop := invocation.section.nested()[step], choreo.Loop):
            raise refuse(loop, "trip", f"a trip is read from an input, and {title(tensor)} is none")


class _Memory:
    def __init__(self, tensors: list[choreo.Tensor]) -> None:
        self.sizes = {tensor: tensor.words for tensor in tensors}
        self.defined: dict[choreo.Tensor, Words] = {}
        self.overwritten: dict[choreo.Tensor, tuple[choreo.Tensor, Op]] = {}
        self.starts: list[int] = []
        self.residents: list[choreo.Tensor] = []
        """The placed tensors that hold data, by address."""
        for tensor in tensors:
            if tensor.role != "activation":
                for lost in self._occupy(tensor, tensor):
                    raise self._aliased(lost, tensor, "starts full")
                self.defined[tensor] = Words.between(0, self.sizes[tensor])

    def apply(self, invocation: Invocation, effects: dict[int, Effect]) -> None:
        touched = [(*invocation.bindings[param], effect) for param, effect in effects.items()]
        for tensor, base, effect in touched:
            if effect.reads and not self._is_full(tensor):
                self._check_reads(invocation, tensor, base, effect)
        for tensor, base, effect in touched:
            if effect.writes:
                for lost in self._occupy(tensor, invocation.call):
                    if lost.role in ("constant", "state"):
                        raise self._aliased(lost, lost, "is needed by the next run")
                    if any(lost is other for other, _, _ in touched):
                        raise self._aliased(lost, invocation.call, "uses both at once")
                known = self.defined.get(tensor, Words.between(0, 0))
                self.defined[tensor] = Words.union([known, effect.defines.shifted(base)])

    def check_output(self, output: choreo.Output) -> None:
        tensor, layout = output.tensor, output.tensor_type.layout
        if layout is None or self._is_full(tensor):
            return
        word = _unpacked(layout, output.shape).first_outside(self.defined.get(tensor, Words.between(0, 0)))
        if word is not None and tensor in self.overwritten:
            raise self._aliased(tensor, output, "reads it after the run")
        if word is not None:
            message = (
                f"no op writes word {word} of {title(tensor)}, which is part of the output {output.key!r}"
            )
            raise refuse(output, "undefined-read", message)

    def _is_full(self, tensor: choreo.Tensor) -> bool:
        return tensor in self.defined and self.defined[tensor].size == self.sizes[tensor]

    def _check_reads(self, invocation: Invocation, tensor: choreo.Tensor, base: int, effect: Effect) -> None:
        defined = self.defined.get(tensor, Words.between(0, 0)).shifted(-base)
        if Words.between(effect.first, effect.last + 1).first_outside(defined) is None:
            return
        word = effect.needs.first_outside(defined)
        if word is None:
            return
        if tensor in self.overwritten:
            raise self._aliased(tensor, invocation.call, "reads it afterwards")
        reach = next(
            each for each in effect.reads if words_of([each]).overlaps(Words.between(word, word + 1))
        )
        step = invocation.section.nested()[reach.step]
        own_base = invocation.bindings[invocation.section.params.index(step.tensor)][1]  # type: ignore[attr-defined]
        message = f"word {base + word} of {title(tensor)} is read before any op has written it"
        raise _error("undefined-read", message, invocation, reach, base + word - own_base, "reads it")

    def _occupy(self, tensor: choreo.Tensor, writer: Op) -> list[choreo.Tensor]:
        """Give it its addresses, and return the tensors that lose theirs."""
        start = tensor.address
        if start is None or tensor in self.defined or not self.sizes[tensor]:
            return []
        low = bisect.bisect_right(self.starts, start)
        if low and self.starts[low - 1] + self.sizes[self.residents[low - 1]] > start:
            low -= 1
        high = bisect.bisect_left(self.starts, start + self.sizes[tensor])
        lost = self.residents[low:high]
        self.starts[low:high], self.residents[low:high] = [start], [tensor]
        self.overwritten.pop(tensor, None)
        for other in lost:
            del self.defined[other]
            self.overwritten[other] = tensor, writer
        return lost

    def _aliased(self, lost: choreo.Tensor, user: Op, use: str) -> VerifyError:
        other, writer = self.overwritten[lost]
        message = f"{title(other)} takes addresses of {title(lost)} while that is in use"
        culprits = (writer, f"fills {title(other)}"), (user, use)
        hint = "tensors share memory only if one is last used in an earlier call than writes the other"
        return VerifyError([Diagnostic("aliased-memory", message, culprits, hint)])


@functools.lru_cache(maxsize=256)
def _unpacked(layout: Layout, shape: Shape) -> Words:
    """The words that hold elements, as opposed to padding alone."""
    words = ceil_div(layout.nbytes(shape), WORD_BYTES)
    try:
        places = layout.places(shape)
    except LayoutError:
        return Words.between(0, words)
    held = np.zeros(words, bool)
    held[places[places >= 0] // (WORD_BYTES // 2)] = True
    return Words.of(np.flatnonzero(held))


class _Round(NamedTuple):
    step: Step
    counters: tuple[int, ...]


def _error(code: str, message: str, at: Invocation, reach: Reach, word: int, act: str) -> VerifyError:
    step = at.section.nested()[reach.step]
    assert isinstance(step, Step)
    ranges = (range(min(loop.rounds(), _ROUNDS_SEARCHED)) for loop in step.loops)
    rounds = [_Round(step, tuple(loop.rounds() - 1 for loop in step.loops))]
    rounds[:0] = (_Round(step, c) for c in itertools.islice(itertools.product(*ranges), _ROUNDS_SEARCHED))
    found = next((each for each in rounds if word in touched_words(each)), _Round(step, ()))
    return VerifyError([Diagnostic(code, message, (remark(found, act), (at.call, "binds the tensor")))])
