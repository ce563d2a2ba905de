"""All of ONNX's node tests: by ONNX's own runner on `reference` and `cpu`, and then on the simulated TPU.

    python benchmarks/onnx_nodes.py [TARGET ...]

The runner's tolerances are those of float32, so `tpu` has a judge of its own, and takes the tests that give
finite floats and are not expansions of others.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import kohaku_ir as kir

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.onnx_backend import known_difference, run_node_tests
from support.onnx_models import node_cases
from support.onnx_nodes import check_node_cases


def by_the_runner(target):
    outcomes = run_node_tests(target=target)
    passed = sum(outcome is None for outcome in outcomes.values())
    refused = sum(isinstance(outcome, kir.KohakuError) for outcome in outcomes.values())
    print(f"{target}: {passed} of {len(outcomes)} pass ({passed / len(outcomes):.1%}), {refused} are refused")
    differing = (name for name, outcome in outcomes.items() if isinstance(outcome, AssertionError))
    for why, count in Counter(known_difference(name) or name for name in differing).items():
        print(f"  {count} differ: {why}", flush=True)


def on_the_tpu():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", kir.KohakuWarning)
        passed, refused = check_node_cases(node_cases(), Path(folder))
    print(f"tpu: {passed} pass, {refused} are refused")


if __name__ == "__main__":
    for target in sys.argv[1:] or ("reference", "cpu", "tpu"):
        on_the_tpu() if target == "tpu" else by_the_runner(target)
