"""A small CNN for handwritten digits, and digits that it was not trained on.

`examples/train_digits.py` made both from scikit-learn's copy of the UCI hand-written digits data.
"""

from pathlib import Path

import numpy as np

from kohaku_ir.support.archives import read_npz

MODEL = Path(__file__).with_name("digits.onnx")
"""From "x" of shape (1, 1, 16, 16) to "logits" of shape (1, 10)."""


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Images, each ready to be the input "x", and their labels."""
    arrays = read_npz(MODEL.with_suffix(".npz"))
    return arrays["images"].astype(np.float32)[:, None], arrays["labels"]
