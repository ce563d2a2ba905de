"""Long and huge models, and compilations that must be repeatable and harmless."""

import os
import sys

import pytest
from support.shell import python

import kohaku_ir as kir


def chain(length):
    b = kir.Builder()
    value = b.input("x", (2,))
    for _ in range(length):
        value = b.relu(value)
    return b.finish({"y": value})


def test_a_long_chain_compiles_and_runs(target):
    assert kir.compile(chain(20_000), target).run({"x": [-1, 2]})["y"].tolist() == [0, 2]


def test_an_interrupted_compilation_leaves_the_module_unchanged(target):
    def interrupt(module, ctx):
        raise KeyboardInterrupt

    module = chain(3)
    with pytest.raises(KeyboardInterrupt):
        kir.compile(module, target, pipeline=[*kir.default_pipeline(target), interrupt])
    assert str(module) == str(chain(3))


HUGE = """
import resource, numpy as np, kohaku_ir as kir
resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
b = kir.Builder()
module = b.finish({"y": b.add(b.input("a", (500_000, 1)), b.input("b", (1, 500_000)))})
for target in ("reference", "cpu", "interp", "tpu"):
    try:
        kir.compile(module, target).run({key: np.ones(t.shape) for key, t in module.inputs.items()})
    except kir.KohakuError as error:
        print("memory" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_a_model_beyond_memory_is_refused_under_a_cap_on_memory_and_time():
    assert python("-c", HUGE) == (0, "True\n" * 4, "")


BRANCHES = """
import sys, numpy as np, kohaku_ir as kir
b = kir.Builder()
x = b.input("x", (8, 32))
module = b.finish({f"y{n}": b.relu(b.matmul(x, b.constant(np.full((32, 8), n + 1.0)))) for n in range(8)})
executable = kir.compile(module)
executable.save(sys.argv[1])
print(executable.module, kir.to_dot(executable.module).source, kir.section_shapes(executable.module))
"""


def test_text_diagrams_shapes_and_instructions_do_not_depend_on_the_hash_seed(tmp_path):
    path, found = tmp_path / "branches.kexe", set()
    for seed in range(4):
        code, out, err = python("-c", BRANCHES, path, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        assert code == 0, err
        found.add((out, path.read_bytes()))
    assert len(found) == 1
