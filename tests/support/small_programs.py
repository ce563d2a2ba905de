"""Random choreographies on pages of one word. Each is correct until it is mutated."""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.choreo import Access, Kernel, Lookup, Pattern, View
from kohaku_ir.formula import Formula, argument
from kohaku_ir.layouts import Flat


def word(at):
    return Pattern.run(at, 1)


def kernel(loads=1):
    """Halves its first word and adds the others."""
    total = sum((argument(n) for n in range(1, loads)), argument(0) * 0.5)
    return Kernel(Formula.of(total), (), tuple(Access(n, 0, ()) for n in range(loads)), (Access(0, 0, ()),))


def load(e, tensor, at, buffer):
    e.reserve(buffer)
    e.read_tiles(tensor, word(at), buffer)
    e.read_barrier()
    e.push(buffer)


def store(e, buffer, tensor, at, landed=True):
    e.wait(buffer)
    e.write_tiles(buffer, tensor, word(at))
    e.write_barrier() if landed else e.flush()
    e.pop(buffer)


def apply(e, ins, out):
    for buffer in ins:
        e.wait(buffer)
    e.reserve(out)
    e.compute(kernel(len(ins)), ins, [out])
    e.push(out)
    for buffer in ins:
        e.pop(buffer)


def running_totals():
    """Adds `x` to half of the row of a state that `row` names, and gives the whole state."""
    program = kir.Choreography()
    x, row = program.input("x", (1, 16), Flat()), program.index("row")
    totals = program.state(np.ones((3, 16)), Flat())
    chosen = Pattern(0, ((1, 1),), lookup=Lookup(row, 0, 1, 3))
    with program.section() as section, section.engine("core0", "compute") as e:
        old, new, out = (section.fifo("core0", 1, 1) for _ in range(3))
        e.reserve(old)
        e.read_tiles(totals, chosen, old)
        load(e, x, 0, new)
        e.push(old)
        apply(e, [old, new], out)
        e.wait(out)
        e.write_tiles(out, totals, chosen)
        e.write_barrier()
        e.pop(out)
    return program.finish({"totals": totals})


def random_program(rng, rounds):
    program = kir.Choreography()
    x = program.input("x", (rounds + 1, 16), Flat())
    y = program.tensor((rounds, 16), Flat(), name="y")
    z = program.tensor((rounds, 16), Flat(), name="z")
    with program.section() as section:
        uses_z = rng.choice(_KINDS)(section, rng, rounds, x, y, z)
    return program.finish({"y": y, "z": z} if uses_z else {"y": y})


def _fifo(section, rng, site="core0"):
    return section.fifo(site, rng.randint(1, 3), 1)


def _writer(section, rng, rounds, buffer, tensor):
    with section.engine(buffer.site, "write") as e:
        landed = rng.random() < 0.5
        with e.loop(rounds) as i:
            store(e, buffer, tensor, i, landed)
        e.write_barrier()


def _pipeline(section, rng, rounds, x, y, z):
    ins, out = [_fifo(section, rng) for _ in range(rng.randint(1, 2))], _fifo(section, rng)
    with section.engine("core0", "read") as e, e.loop(rounds) as i:
        for offset, buffer in enumerate(ins):
            load(e, x, i + offset, buffer)
    with section.engine("core0", "compute") as e, e.loop(rounds):
        apply(e, ins, out)
    _writer(section, rng, rounds, out, y)


def _paced(section, rng, rounds, x, y, z):
    buffer, lag = _fifo(section, rng), rng.randint(0, 1)
    go, done = section.semaphore("core0"), section.semaphore("host")
    with section.engine("core0", "read") as e:
        with e.loop(rounds) as i:
            e.sem_wait(go, i + 1 - lag)
            load(e, x, i, buffer)
        e.sem_inc(done, "host")
    _writer(section, rng, rounds, buffer, y)
    with section.engine("core0", "write") as e:
        e.sem_inc(done, "host")
    with section.engine("host", "host") as e:
        with e.loop(rounds):
            e.sem_inc(go, "core0")
        e.sem_wait(done, 2)


def _multicast(section, rng, rounds, x, y, z):
    source = _fifo(section, rng)
    receivers = [_fifo(section, rng, f"core{n + 1}") for n in range(rng.randint(1, 2))]
    channel, discard = section.channel("core0", receivers), len(receivers) > 1 or rng.random() < 0.5
    with section.engine("core0", "read") as e, e.loop(rounds) as i:
        e.reserve(source)
        e.read_tiles(x, word(i), source)
        e.read_barrier()
        e.add(*channel.send(source, discard))
        if not discard:
            e.push(source)
    for buffer, tensor in zip(receivers, (y, z), strict=False):
        with section.engine(buffer.site, "read") as e, e.loop(rounds) as i:
            e.add(*channel.receive(buffer))
            store(e, buffer, tensor, i)
    if not discard:
        _writer(section, rng, rounds, source, z)
    return len(receivers) > 1 or not discard


def _through_memory(section, rng, rounds, x, y, z):
    first, second = _fifo(section, rng), _fifo(section, rng, "core1")
    group, written = section.group("core0", others=["core1"]), section.semaphore("core1")
    with_barriers = rng.random() < 0.4
    with section.engine("core0", "write") as e, e.loop(rounds) as i:
        load(e, x, i, first)
        store(e, first, z, i)
        e.barrier(group) if with_barriers else e.sem_inc(written, "core1")
    with section.engine("core1", "read") as e, e.loop(rounds) as i:
        e.barrier(group) if with_barriers else e.sem_wait(written, i + 1)
        load(e, z, i, second)
        store(e, second, y, i)
    return True


def _taking_turns(section, rng, rounds, x, y, z):
    """Two engines use one memory under two names, and pass a flag back and forth."""
    first = _fifo(section, rng)
    second = section.fifo("core0", rng.randint(1, first.depth), 1, alias=first)
    flags, resetting = [section.semaphore("core0", init=1), section.semaphore("core0")], rng.random() < 0.5
    for turn, (kind, buffer, tensor) in enumerate((("read", first, y), ("write", second, z))):
        with section.engine("core0", kind) as e, e.loop(rounds) as i:
            e.sem_wait(flags[turn], 1 if resetting else i + 1, exact=rng.random() < 0.5)
            if resetting:
                e.sem_set(flags[turn], 0)
            load(e, x, i + turn, buffer)
            store(e, buffer, tensor, i)
            e.sem_inc(flags[1 - turn], "core0")
    return True


def _window(section, rng, rounds, x, y, z):
    buffer, out = section.fifo("core0", rng.randint(2, 3), 1), _fifo(section, rng)
    with section.engine("core0", "read") as e, e.loop(rounds + 1) as i:
        load(e, x, i, buffer)
    with section.engine("core0", "compute") as e:
        with e.loop(rounds):
            e.wait(buffer, 2)
            e.reserve(out)
            e.compute(kernel(2), [buffer, View(buffer, 1)], [out])
            e.push(out)
            e.pop(buffer)
        e.pop(buffer)
    _writer(section, rng, rounds, out, y)


_KINDS = (_pipeline, _paced, _multicast, _through_memory, _taking_turns, _window)
