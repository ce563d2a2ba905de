import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir.dialects.tensor import Unary
from kohaku_ir.formula import PRIMITIVES, Formula, Term, argument
from kohaku_ir.formula.functions import FUNCTIONS
from kohaku_ir.ir.op import op
from kohaku_ir.passes.pipelines import TENSOR_PASSES
from kohaku_ir.targets.cpu.functions import FROM_C_LIBRARY

SIZES = (
    np.concatenate([np.linspace(0, 8, 801), np.geomspace(1e-6, 65504, 300)]).astype(np.float16).astype(float)
)
# The others need fused products, so `tpu_tensor/test_functions.py` checks them on the simulator.
EXPANDED = [name for name, each in FUNCTIONS.items() if each.arity == 1 and name not in FROM_C_LIBRARY]


def evaluate_rounded(formula, bits, *args):
    """With every step rounded to that many bits, in float32's range."""
    values = []
    with np.errstate(all="ignore"):
        for kind, uses, numbers in formula.steps:
            if kind in ("arg", "const"):
                exact = args[int(numbers[0])] if kind == "arg" else numbers[0]
            else:
                exact = PRIMITIVES[kind][1](*(values[use] for use in uses))
            fraction, exponent = np.frexp(exact)
            values.append(
                np.ldexp(np.round(fraction * 2**bits) / 2**bits, exponent).astype(np.float32).astype(float)
            )
    return values[formula.results[0]]


@pytest.mark.parametrize("bits, tolerance", [(24, 2e-6), (16, 5e-4)])
@pytest.mark.parametrize("name", EXPANDED)
def test_expansions_are_accurate_in_short_floats(name, bits, tolerance):
    x = SIZES if name in ("log", "sqrt") else np.concatenate([SIZES, -SIZES])
    x = x[x < 11] if name in ("exp", "expm1") else x
    formula = Formula.of(Term(name, argument(0)))
    floor = 0 if name in ("tanh", "erf", "sqrt") else tolerance / 10
    np.testing.assert_allclose(
        evaluate_rounded(formula.expanded(), bits, x), formula.evaluate(x)[0], tolerance, floor
    )


def test_powers_keep_their_sign():
    base, exponent = np.meshgrid([-3, -1, -0.5, 0, 0.5, 2], [-3.0, -2, 0, 1, 2, 5])
    power = Formula.of(argument(0) ** argument(1)).expanded()
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(power.evaluate(base, exponent)[0], base**exponent)
        for fixed in (-3, -1, -0.5, 0, 0.5, 1.5, 6, 7):
            x = base if fixed % 1 == 0 else abs(base)
            np.testing.assert_allclose(Formula.of(argument(0) ** fixed).expanded().evaluate(x)[0], x**fixed)


@op("test.softsign")
class Softsign(Unary):
    """An op of a user's own."""

    width: float = 1.0

    def trace(self, x):
        return x / (abs(x) + self.width)


def test_one_declaration_prints_runs_and_differentiates():
    b = kir.Builder()
    module = kir.parse(str(b.finish({"y": b.emit(Softsign(b.input("x", (3,)), 2.0))})))
    for pipeline in ((), TENSOR_PASSES):
        result = kir.compile(kir.grad(module), "reference", pipeline=pipeline).run(
            {"x": [-2, 0, 6], "d_y": [1, 1, 1]}
        )
        assert result["y"].tolist() == [-0.5, 0, 0.75]
        assert result["d_x"].tolist() == [2 / 16, 2 / 4, 2 / 64]
