"""A small hand-written choreography with buffers, a multicast handshake, loops and repeated calls."""

from kohaku_ir import Module, TensorType
from kohaku_ir.dialects import choreo as c
from kohaku_ir.dialects.choreo.builder import SectionBuilder, read
from kohaku_ir.layouts import Flat


def section(rounds):
    s = SectionBuilder()
    source, result = s.declare(c.Param()), s.declare(c.Param())
    here, there = (s.declare(c.Fifo(site, 2, 4)) for site in ("core0", "core1"))
    channel = s.channel("core0", [there])
    sender, receiver, writer = (
        s.program("core0", "read"),
        s.program("core1", "read"),
        s.program("core1", "write"),
    )
    with sender.loops([rounds]) as (i,):
        sender.add(*read(source, c.Pattern(4 * i, ((4, 1),)), here), *channel.send(here, discard=True))
    with receiver.loops([rounds]):
        receiver.add(*channel.receive(there))
    with writer.loops([rounds]) as (i,):
        store = c.WriteTiles(there, result, c.Pattern(4 * i, ((4, 1),)))
        writer.add(c.Wait(there), store, c.WriteBarrier(), c.Pop(there))
    return s.finish()


def module(rounds=(8, 8, 4)):
    """One call of a section of its own for each count."""
    kind = TensorType((512,), layout=Flat())
    x = c.Input("x", type=TensorType((512,)))
    ops = [x, value := c.Tensor("input", x, type=kind)]
    for number, count in enumerate(rounds):
        kind = TensorType((64 * count,), layout=Flat())
        body, result = section(count), c.Tensor(type=kind)
        ops += [body, result, c.Call(body, (value, result), origin=f"layer{number}")]
        value = result
    return Module([*ops, c.Output("y", value, type=kind)])
