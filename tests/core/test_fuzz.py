"""Damaged text gets a `KohakuError`, or reads as a module that prints and parses unchanged.

`python tests/core/test_fuzz.py 100000` runs a longer search.
"""

import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1]))
from support import relay, toy
from support.shell import python

import kohaku_ir as kir

PIECES = [*'[](){}<>,=%@:"\\*+-.e#\n\t\0é²٣', "9" * 5000, "none", "%i0", "Data", "Flat(", "float32[", "1e999"]
NUMBERS = ["0", "1", "-1", "2", "7", "1000", "4294967296", "9" * 30, "0.5", "nan", "true", "none", '""', "[]"]


def tensor_text():
    b = kir.Builder()
    x = b.conv2d(b.input("x", (1, 2, 6, 6)), np.ones((2, 2, 2, 2)), stride=2, padding=1)
    x = b.max_pool2d(b.relu(x), 2)
    y = b.softmax(b.matmul(b.flatten(b.permute(x, (0, 2, 3, 1)), 1), b.input("w", (8, 2))), -1)
    module = kir.grad(b.finish({"y": b.cat([y, y], 1)}), wrt=["x"])
    return str(kir.Pipeline("fuse-elementwise, conv-grad-to-phases").run(module))


TEXTS = {
    "toy": lambda: toy.SAMPLE,
    "tensor": tensor_text,
    "multicast": lambda: str(relay.module((8,))),
    "matmul": (Path(__file__).parents[2] / "examples/plugin/kohaku_ir_example/naive.kir").read_text,
}


def mutated(text, rng):
    for _ in range(rng.choice([1, 1, 2])):
        at, other = rng.randrange(len(text)), rng.randrange(len(text))
        pattern = rng.choice([None, r"(?<![\w%])\d+", r"%\w+"])
        if pattern is None:
            patch = rng.choice(["", rng.choice(PIECES), text[other : other + rng.randint(1, 20)]])
            text = text[:at] + patch + text[at + rng.choice([0, 1, 1, 8]) :]
        else:
            found = list(re.finditer(pattern, text))
            old = rng.choice(found)
            new = rng.choice(found)[0] if old[0][0] == "%" else rng.choice(NUMBERS)
            text = text[: old.start()] + new + text[old.end() :]
    return text


def accepted(text):
    try:
        module = kir.parse(text)
    except kir.KohakuError as error:
        assert re.match(r"<text>:\d+:\d+: ", str(error))
        return False
    assert str(kir.parse(str(module))) == str(module)
    try:
        kir.verify(module)
    except kir.KohakuError:
        return False
    kir.to_dot(module)
    return True


@pytest.mark.parametrize("name", TEXTS)
def test_mutants(name, count=300, seed=0):
    rng, text = random.Random(seed), TEXTS[name]()
    assert accepted(text)
    assert 0 < sum(accepted(mutated(text, rng)) for _ in range(count)) < count / 2


CAPPED = """
import resource, kohaku_ir as kir
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for line in (
    'tensor.input key="x" : float32[' + '9999999,' * 100_000 + ']',
    'tensor.input key="x" : float32[4000000,4000000]',
    'tensor.constant data=Data(float32[100000,100000], [1])',
    'tensor.constant data=Data(float32[100000,100000], "base64:AAAA")',
    'tensor.constant data=' + '[' * 1_000_000,
    'tensor.input key=' + '"\\\\' * 200_000,
    'tensor.input key=' + '+ ' * 200_000,
    'x' * 1_000_000,
    'choreo.section {\\n' * 100_000,
):
    try:
        kir.parse('kir 1\\n' + line)
    except kir.KohakuError as error:
        print(len(str(error)) < 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_absurd_text_is_refused_under_a_cap_on_memory_and_time():
    assert python("-c", CAPPED) == (0, "True\n" * 9, "")


if __name__ == "__main__":
    for each in TEXTS:
        test_mutants(each, int(sys.argv[1]), seed=1)
