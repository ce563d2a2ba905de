"""Mutants of compiled and hand-written programs, through the verifier, `interp` and the strict simulator."""

import functools
import random
import warnings

import double_buffered_matmul
import multicast_matmul
import numpy as np
import variable_length

import kohaku_ir as kir
from support.mutants import inputs_for, mutate, run_everywhere, verdict
from support.small_programs import random_program

TOLERANCE = 0.01
"""Of the largest element. A last bit of FP16 that differs may flip one of the next product's seven."""


def _weights(b, *shape):
    return b.constant(np.random.default_rng(0).normal(size=shape) / np.sqrt(np.prod(shape[1:])))


def _mlp(b):
    hidden = b.relu(b.add(b.matmul(b.input("x", (96, 128)), _weights(b, 128, 128)), _weights(b, 128)))
    return b.matmul(hidden, _weights(b, 128, 32))


def _convolution(b):
    x = b.input("x", (1, 32, 10, 10))
    return b.max_pool2d(b.relu(b.add(b.conv2d(x, _weights(b, 32, 32, 3, 3), padding=1), x)), 2)


def _strided_gradient(b):
    d = b.input("d", (1, 32, 6, 6))
    return b.conv2d_input_grad(d, _weights(b, 32, 32, 3, 3), (1, 32, 12, 12), stride=2, padding=1)


def _shared_fetches(b):
    return b.matmul(b.input("a", (256, 256)), b.input("b", (256, 256)))


def _softmax(b):
    return b.softmax(b.input("x", (80, 200)), -1)


MODELS = {f.__name__[1:]: f for f in (_mlp, _convolution, _strided_gradient, _shared_fetches, _softmax)}
EXAMPLES = (double_buffered_matmul.build, lambda: multicast_matmul.build(3), variable_length.build)


@functools.cache
def compiled(name):
    b = kir.Builder()
    return kir.default_pipeline("tpu").run(b.finish({"y": MODELS[name](b)}))


def mutant_of(seed):
    """Whether its original is compiled or hand-written, the mutant, and what was changed."""
    rng = random.Random(seed)
    if seed % 2:
        return "compiled", *mutate(compiled(rng.choice(list(MODELS))), rng)
    original = rng.choice(EXAMPLES)() if seed % 4 else random_program(rng, rng.randint(2, 6))
    return "hand-written", *mutate(original, rng)


def judge(module):
    """What became of a program. One that the verifier accepts and that then misbehaves raises."""
    if verdict(module) is not None:
        return "refused"
    inputs = inputs_for(module)
    kir.certify(module).recheck(module)
    expected = run_everywhere(module, inputs)
    with warnings.catch_warnings(action="ignore", category=kir.KohakuWarning):
        try:
            executable = kir.compile(module, pipeline=_still_needed(module))
        except kir.VerifyError as error:
            assert error.diagnostics[0].code == "inexpressible", error
            return "runs on interp"
        result = executable.run(inputs)
    for name, values in expected.items():
        assert np.abs(result[name] - values).max() <= TOLERANCE * np.abs(values).max(), f"{name} differs"
    return "runs on interp and tpu"


def _still_needed(module):
    placed = any(tensor.address is not None for tensor in module.walk("choreo.tensor"))
    return [] if placed else None
