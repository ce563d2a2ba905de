"""The builder of hand-written choreographies. Each op remembers the line of Python that made it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec

import numpy as np

from kohaku_ir.dialects.choreo import steps
from kohaku_ir.dialects.choreo.access import Trip, View
from kohaku_ir.dialects.choreo.bodies import Gemm, Kernel
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.dialects.choreo.control import Loop
from kohaku_ir.dialects.choreo.memory import Input, Output, Tensor
from kohaku_ir.dialects.choreo.resources import Fifo, Group, Param, Semaphore
from kohaku_ir.dialects.choreo.sections import Call
from kohaku_ir.ir.affine import Affine
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.diagnostics import caller_location
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op, OpT
from kohaku_ir.ir.types import TensorType
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError

P = ParamSpec("P")


def _located(op: OpT) -> OpT:
    # The op is in no module yet, so there is no rewriter to tell.
    object.__setattr__(op, "location", op.location or caller_location())
    return op


def _adds(kind: Callable[P, Op]) -> Callable[Concatenate["EngineWriter", P], None]:
    def method(self: "EngineWriter", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.add(kind(*args, **kwargs))

    method.__doc__ = kind.__doc__
    return method


class EngineWriter(Program):
    """Each method adds the op of its name and takes that op's fields. Tensors stand for parameters."""

    def __init__(self, program: Program, section: "SectionWriter") -> None:
        super().__init__(program.engine)
        self._section = section

    reserve = _adds(steps.Reserve)
    push = _adds(steps.Push)
    wait = _adds(steps.Wait)
    pop = _adds(steps.Pop)
    read_tiles = _adds(steps.ReadTiles)
    read_barrier = _adds(steps.ReadBarrier)
    write_tiles = _adds(steps.WriteTiles)
    write_barrier = _adds(steps.WriteBarrier)
    flush = _adds(steps.Flush)
    mcast_send = _adds(steps.McastSend)
    mcast_set_valid = _adds(steps.McastSetValid)
    sem_set = _adds(steps.SemSet)
    sem_inc = _adds(steps.SemInc)
    sem_wait = _adds(steps.SemWait)
    barrier = _adds(steps.Barrier)
    acquire_acc = _adds(steps.AcquireAcc)
    release_acc = _adds(steps.ReleaseAcc)
    pack_acc = _adds(steps.PackAcc)

    def compute(
        self, function: Gemm | Kernel, ins: Iterable[View | Fifo] = (), outs: Iterable[Fifo] = (), **more: Any
    ) -> None:
        """A buffer among `ins` stands for a view of its front page."""
        views = tuple(View(each) if isinstance(each, Fifo) else each for each in ins)
        self.add(steps.Compute(function, views, tuple(outs), **more))

    @contextlib.contextmanager
    def loop(self, count: int | Trip) -> Iterator[Affine]:
        """Gives the counter, which may be used in addresses, views and thresholds."""
        with self.inside(self._bound(Loop(count))) as loop:
            yield loop.counter

    def add(self, *ops: Op) -> None:
        super().add(*map(self._bound, ops))

    def _bound(self, op: OpT) -> OpT:
        self._section.require_open()
        params: dict[Op, Op] = {
            used: self._section.param(used) for used in op.operands if isinstance(used, Tensor)
        }
        return _located(op.copy(params) if params else op)


class SectionWriter(SectionBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.params: dict[Tensor, Param] = {}
        self.is_open = True

    def declare(self, declaration: OpT) -> OpT:
        self.require_open()
        return super().declare(_located(declaration))

    def param(self, tensor: Tensor) -> Param:
        if tensor not in self.params:
            dtype = "index" if tensor.is_index else tensor.layout.dtype
            self.params[tensor] = self.declare(Param(dtype, origin=tensor.origin))
        return self.params[tensor]

    def fifo(
        self,
        site: str,
        depth: int,
        page_tiles: int,
        space: Literal["a", "b", "local", "virtual"] = "local",
        *,
        name: str = "",
        **more: Any,
    ) -> Fifo:
        return self.declare(Fifo(site, depth, page_tiles, space, origin=name, **more))

    def semaphore(self, *sites: str, init: int = 0, name: str = "") -> Semaphore:
        return self.declare(Semaphore(sites, init, origin=name))

    def group(self, sender: str, receivers: Iterable[Fifo] = (), others: Iterable[str] = ()) -> Group:
        return self.declare(Group(sender, tuple(receivers), tuple(others)))

    @contextlib.contextmanager
    def engine(self, site: str, kind: Literal["read", "compute", "write", "host"]) -> Iterator[EngineWriter]:
        """Opening an engine again goes on with its program."""
        program = self.program(site, kind)
        _located(program.engine)
        yield EngineWriter(program, self)

    def require_open(self) -> None:
        if not self.is_open:
            raise KohakuError(f"{caller_location()}: the `with` block of this section has ended")


class Choreography:
    """Builds a module of tensors and of sections that run one after another."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def input(self, name: str, shape: Sequence[int], layout: Layout) -> Tensor:
        """An array that each run is given, packed into memory in that order."""
        return self._input(name, TensorType(tuple(shape)), layout)

    def index(self, name: str, shape: Sequence[int] = ()) -> Tensor:
        """An input of integers. It stays on the host, for a `Trip` or a `Lookup`."""
        return self._input(name, TensorType(tuple(shape), "int64"), None)

    def constant(self, values: Any, layout: Layout, *, name: str = "") -> Tensor:
        return self._filled("constant", values, layout, name)

    def state(self, values: Any, layout: Layout, *, name: str = "") -> Tensor:
        """Memory that starts as `values`, may be written, and lasts from one run to the next."""
        return self._filled("state", values, layout, name)

    def tensor(self, shape: Sequence[int], layout: Layout, *, name: str = "") -> Tensor:
        """Memory for a result. It starts undefined."""
        return self._add(Tensor(type=TensorType(tuple(shape), layout=layout), origin=name))

    @contextlib.contextmanager
    def section(self, name: str = "") -> Iterator[SectionWriter]:
        writer, location = SectionWriter(), caller_location()
        yield writer
        writer.is_open = False
        section = self._add(writer.finish().copy(origin=name, location=location))
        self._add(Call(section, tuple(writer.params), origin=name, location=location))

    def finish(self, outputs: Mapping[str, Tensor]) -> Module:
        """The module, well formed but not yet proved: `kir.verify` and `kir.compile` do that."""
        if not isinstance(outputs, Mapping) or not all(isinstance(t, Tensor) for t in outputs.values()):
            raise KohakuError('finish takes the output tensors by name, as in finish({"y": y})')
        ends = [_located(Output(name, tensor, type=tensor.type)) for name, tensor in outputs.items()]
        copies: dict[Op, Op] = {}
        for op in [*self._ops, *ends]:
            copies[op] = op.copy({used: copies[used] for used in op.operands if used in copies})
        module = Module(copies.values())
        check_form(module)
        return module

    def _input(self, name: str, plain: TensorType, layout: Layout | None) -> Tensor:
        source = self._add(Input(name, type=plain))
        return self._add(Tensor("input", source, type=plain.with_layout(layout), origin=name))

    def _filled(self, role: Literal["constant", "state"], values: Any, layout: Layout, name: str) -> Tensor:
        try:
            array = np.asarray(values, np.float32)
        except (TypeError, ValueError) as error:
            raise KohakuError(f"a {role} must be an array of numbers: {error}") from None
        kind = TensorType(array.shape, layout=layout)
        return self._add(Tensor(role, data=Data(array), type=kind, origin=name))

    def _add(self, op: OpT) -> OpT:
        self._ops.append(_located(op))
        return op
