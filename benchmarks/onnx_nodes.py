"""All of ONNX's node tests that import and give finite floats, on the simulated TPU.

python benchmarks/onnx_nodes.py
"""

import sys
import tempfile
import warnings
from pathlib import Path

import kohaku_ir as kir

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.onnx_models import node_cases
from support.onnx_nodes import check_node_cases

if __name__ == "__main__":
    warnings.simplefilter("error", kir.KohakuWarning)
    with tempfile.TemporaryDirectory() as folder:
        passed, refused = check_node_cases(node_cases(), Path(folder))
    print(f"{passed} pass, {refused} are refused")
