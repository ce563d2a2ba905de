"""Cycles and accuracy of convolutional networks at both precisions, in strict mode.

    python benchmarks/networks.py [NAME ...]

Errors are relative L2 against torch in float64, over scikit-image's four photographs. The gradient's is taken
through the machine's own ReLU masks and pool winners. MobileNetV2 has random weights.
"""

import sys
from pathlib import Path

# transformers.py in this folder would hide the library of that name.
sys.path.remove(str(Path(__file__).resolve().parent))
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]
