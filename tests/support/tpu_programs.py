"""Short ways to write rounds for the simulator by hand."""

from kohaku_ir.targets.tpu import Simulator
from kohaku_ir.targets.tpu.isa import cluster, core, mover, vector

AGENT = (0, 1)


def kick(unit, *flits):
    return ("kick", unit, flits)


def wait(unit, acks=0):
    """Await everything kicked to the unit so far, and `acks` acknowledgements."""
    return ("wait", unit, acks)


def round_of(*actions):
    """Kicks, waits and lists of raw steps, in order. What is left is awaited at the end."""
    flits, steps, owed = [], [["seed", 512]], {}
    for action in actions:
        if isinstance(action, list):
            steps += action
        elif action[0] == "kick":
            steps.append(["kick", *action[1], len(flits), len(action[2])])
            flits += action[2]
            owed[action[1]] = owed.get(action[1], 0) + len(action[2])
        else:
            steps.append(["await", *action[1], owed.pop(action[1], 0) + action[2]])
    return {"flits": flits, "steps": steps + [["await", *unit, count] for unit, count in owed.items()]}


def run(*actions, machine="6+4", strict=True, memory=(), **options):
    """One round on a fresh simulator. Gives the simulator and the report."""
    simulator = Simulator(machine, strict=strict)
    for address, raw in dict(memory).items():
        simulator.write(address, raw)
    return simulator, simulator.run([round_of(*actions)], **options)


def gemm(gm=1, gn=1, nk=1, anchor=cluster.TRUE_ANCHOR, **fields):
    return cluster.GEMM(gm=gm, gn=gn, nk=nk, anchor=anchor, **fields)


def walk(desc, base, count, stride=32):
    return [core.set_base(desc, base), core.set_dimension(desc, 0, stride, count)]


def program(*words, halt=True):
    """The flits that load a vector program and run it."""
    words = (*words, vector.HALT()) if halt else words
    return [*(core.IMEM(pc=pc, word=word) for pc, word in enumerate(words)), core.RUN()]


def command(mode, destination, source=(0, [(1, 0)]), poll=True, **control):
    """The steps of one mover command. A side is (base, [(count, stride), ...])."""
    steps = []
    for side, (base, dims) in ((mover.SOURCE, source), (mover.DESTINATION, destination)):
        steps.append(mover.write_step(mover.HEADER, side=side, base=base, dims=len(dims)))
        for dim, (count, stride) in enumerate(dims):
            steps.append(mover.write_step(mover.DIMENSION, side=side, dim=dim, count=count, stride=stride))
            steps.append(mover.write_step(mover.COMMIT))
    steps.append(mover.write_step(mover.CONTROL, mode=mode, bursts=1, start=1, **control))
    return [*steps, mover.poll_step()] if poll else steps


def copy(source, destination, words, poll=True):
    return command(mover.COPY, (destination, [(words, 32)]), (source, [(words, 32)]), poll)
