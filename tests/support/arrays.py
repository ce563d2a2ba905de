"""Comparisons of arrays that the oldest supported numpy lacks."""

import numpy as np


def assert_strictly_close(actual, expected, rtol=1e-7, atol=0, err_msg=""):
    """The shapes and dtypes must be equal too."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), err_msg
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=err_msg)
