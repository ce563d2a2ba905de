"""Small changes to choreographies, and what must hold of any that the verifier accepts."""

import random

import attrs
import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from support.small_programs import random_program

SCHEDULES = [
    ("round-robin", "early"),
    ("round-robin", "late"),
    ("reverse", "late"),
    ("reverse", "early"),
    ("movement-first", "late"),
    ("movement-first", "early"),
    ("compute-first", "late"),
    ("compute-first", "early"),
    ("seeded", "seeded"),
]
_NUMBERS = (
    "pages",
    "count",
    "depth",
    "value",
    "init",
    "by",
    "keep",
    "offset",
    "tiles",
    "page_tiles",
    "address",
)
_FLAGS = ("exact", "discard", "hold_path", "accumulate")


def mutate(module, rng):
    """A copy with one op dropped, doubled, swapped, off by one or pointed elsewhere, and what was done."""
    while True:
        mutant = module.copy()
        ops = list(mutant.walk())
        op = ops[rng.randrange(len(ops))]
        edits = list(_edits(op, kir.Rewriter(mutant), rng))
        if edits:
            name, edit = rng.choice(edits)
            edit()
            return mutant, f"{name} {op.name} (op {ops.index(op)})"


def _edits(op, rewriter, rng):
    def update(**changes):
        return lambda: rewriter.update(op, **changes)

    if isinstance(op, Step | choreo.Call):
        siblings = list(op.parent.body) if op.parent else [op]
        yield "drop", lambda: rewriter.erase(op)
        yield "double", lambda: rewriter.insert(op.copy(), after=op)
        if op is not siblings[-1]:
            yield "swap", lambda: rewriter.move(op, after=siblings[siblings.index(op) + 1])
    section = op.enclosing(choreo.Section)
    for field in op.fields:
        value, step = getattr(op, field), rng.choice((-1, 1))
        if field in _NUMBERS and value is not None and not isinstance(value, choreo.Trip):
            yield f"{field}{step:+}", update(**{field: value + step})
        elif field in _FLAGS:
            yield f"flip {field}", update(**{field: not value})
        elif isinstance(value, choreo.Pattern):
            yield f"base{step:+}", update(pattern=attrs.evolve(value, base=value.base + step))
        elif isinstance(op, Step) and isinstance(value, choreo.Fifo | choreo.Semaphore | choreo.Param):
            site = getattr(value, "site", None)
            others = [o for o in section.body if type(o) is type(value) and getattr(o, "site", None) == site]
            if len(others) > 1:
                yield f"other {field}", update(**{field: rng.choice([o for o in others if o is not value])})
        elif field == "at":
            yield "other site", update(at=rng.choice([engine.site for engine in section.engines]))


def verdict(module):
    """The code of the verifier's error, or None."""
    try:
        kir.verify(module, "6+4")
    except kir.VerifyError as error:
        return error.diagnostics[0].code
    return None


def is_well_formed(module):
    with kir.without_proofs():
        return verdict(module) is None


def small_mutant(seed, rounds):
    rng = random.Random(seed)
    module = random_program(rng, rng.choice(rounds))
    assert verdict(module) is None
    for _ in range(rng.choice((1, 1, 2))):
        module = mutate(module, rng)[0]
    return module


def inputs_for(module, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(size=kind.shape) if kind.dtype == "float32" else np.full(kind.shape, 3)
        for name, kind in module.inputs.items()
    }


def run_everywhere(module, inputs):
    """The outputs, which must be the same bits under every schedule."""
    executable = kir.compile(module, "interp", pipeline=[])
    first, *others = (executable.under(*schedule).run(inputs) for schedule in SCHEDULES)
    for schedule, result in zip(SCHEDULES[1:], others, strict=True):
        for name in first:
            assert result[name].tobytes() == first[name].tobytes(), f"{name} differs under {schedule}"
    return first
