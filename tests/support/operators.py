"""PyTorch's own samples of each operator through `from_torch`, judged by eager torch and its autograd.

Each sample is also run on values of ours in its shapes: zeros, ties, bounds and extremes.
"""

import functools
import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

import kohaku_ir as kir

TARGETS = ("reference", "cpu")
DTYPES = (torch.float32, torch.int64, torch.uint8)
FLOATS = {
    "zeros": [0],
    "ties": [0, 1, 1, -1, 2, 2],
    "bounds": [0, 0.5, -0.5, 1, -1, 3, -3, 6, 20],
    "extremes": [1e-8, -1e-8, 18, -18, 90, -90, 1e4, -1e4],
}
INTEGERS = {
    torch.int64: {"ties": [1, 1, -1, 2, 2], "extremes": [3, -7, 2**24 + 1, -(2**53) - 1, 2**62 + 5]},
    torch.uint8: {"extremes": [1, 3, 127, 128, 255]},
}
# Their results are whatever the memory held, or are random.
UNDEFINED = ("empty", "new_empty", "resize", "rand", "nn.functional.fractional")
MOST_ELEMENTS = 20_000
MOST_TOGETHER = 64
RELATIVE, ABSOLUTE = 1e-4, 1e-5


def _stable_topk(x, k, dim=-1, largest=True, sorted=True):
    return [
        each.narrow(dim, 0, k) if x.ndim else each
        for each in x.sort(dim=dim, descending=largest, stable=True)
    ]


def _stable_kthvalue(x, k, dim=-1, keepdim=False):
    found = [each.narrow(dim, k - 1, 1) if x.ndim else each for each in x.sort(dim=dim, stable=True)]
    return found if keepdim else [each.squeeze(dim) for each in found]


def _stable_sort(x, dim=-1, descending=False, stable=True):
    return x.sort(dim=dim, descending=descending, stable=True)


def _copied_into_view(x, source, *view, **options):
    x = x.clone()
    x.as_strided(*view, **options).copy_(source)
    return x


# What these are judged by, in place of themselves. torch leaves the order of equal elements open unless a
# sort is stable, and the gradient of its `as_strided_scatter` fails its own `gradcheck`.
ORACLES = {
    torch.topk: _stable_topk,
    torch.kthvalue: _stable_kthvalue,
    torch.sort: _stable_sort,
    torch.argsort: lambda *args, **options: _stable_sort(*args, **options)[1],
    torch.msort: lambda x: _stable_sort(x, 0)[0],
    torch.as_strided_scatter: _copied_into_view,
}


class Verdict(NamedTuple):
    kind: str
    """passes, refused, wrong or traceback"""
    detail: str = ""


class Sample:
    """One call. Its tensors of the dtype under test are the model's inputs, and the rest are constants."""

    def __init__(self, operator: Any, sample: Any, dtype: Any) -> None:
        self.operator, self.summary = operator, " ".join(sample.summary().split())
        self.leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [at for at, x in enumerate(self.leaves) if torch.is_tensor(x) and x.dtype == dtype]
        self.inputs = [self.leaves[at].detach().clone() for at in self.places]

    def __call__(self, inputs, as_oracle=False):
        operator = ORACLES.get(self.operator, self.operator) if as_oracle else self.operator
        leaves = list(self.leaves)
        for at, x in zip(self.places, inputs, strict=True):
            leaves[at] = x
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [y for y in pytree.tree_leaves(operator(first, *args, **kwargs)) if torch.is_tensor(y)]


class Calls(torch.nn.Module):
    """Many samples in one model, since each export has a large fixed cost."""

    def __init__(self, samples):
        super().__init__()
        self.calls = [sample.__call__ for sample in samples]

    def forward(self, x):
        return [call(inputs) for call, inputs in zip(self.calls, x, strict=True)]


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if not info.name.startswith(UNDEFINED)}


def samples_of(name, dtype, most=None):
    """Those that torch itself can run, or a seeded choice of them."""
    info = operators()[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        given = [each for each in list(info.sample_inputs("cpu", dtype)) if _is_plain(each)]
    samples = [Sample(info.op, each, dtype) for each in given]
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(len(samples))
    return [
        samples[at]
        for at in sorted(order[:most])
        if samples[at].inputs and _eager(samples[at], samples[at].inputs)
    ]


def _is_plain(sample):
    tensors = filter(torch.is_tensor, pytree.tree_leaves((sample.input, sample.args, sample.kwargs)))
    return all(x.layout == torch.strided and x.numel() <= MOST_ELEMENTS for x in tensors)


def judge(samples, targets=TARGETS):
    """A verdict for each sample. A group that cannot be imported or run is halved."""
    verdicts, groups = {}, [samples[at : at + MOST_TOGETHER] for at in range(0, len(samples), MOST_TOGETHER)]
    while groups:
        group = groups.pop()
        try:
            with warnings.catch_warnings(action="ignore"):
                verdicts.update(zip(group, _judge_together(group, targets), strict=True))
        except Exception as error:
            kind = "refused" if isinstance(error, kir.KohakuError) else "traceback"
            if len(group) == 1:
                verdicts[group[0]] = Verdict(kind, f"{type(error).__name__}: {error}"[:300])
            elif f"({len(group)}x" in str(error):
                # Every one of them uses an operator that has no converter.
                verdicts.update(dict.fromkeys(group, Verdict(kind, str(error)[:300])))
            else:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return [verdicts[sample] for sample in samples]


def _judge_together(samples, targets):
    module = kir.from_torch(Calls(samples), ([sample.inputs for sample in samples],))
    dtype = samples[0].inputs[0].dtype
    if dtype.is_floating_point and any(kind.dtype == "float32" for kind in module.outputs.values()):
        module = kir.grad(module)
    executables = {target: kir.compile(module, target) for target in targets}
    faults = {}
    for family, values in {"torch's": None, **INTEGERS.get(dtype, FLOATS)}.items():
        inputs, expected = {}, {}
        for at, sample in enumerate(samples):
            given = sample.inputs if values is None else _filled(sample.inputs, values)
            # Where torch refuses our values, as indices or divisors say, its own stand in.
            given = given if _eager(sample, given) else sample.inputs
            # Floats are float32 in the IR, so they cannot follow torch's float64 from 64-bit integers.
            if dtype == torch.int64 and family == "extremes" and _gives_floats(sample):
                given = sample.inputs
            inputs.update({f"x_{at}_{i}": x for i, x in enumerate(given)})
            single, double = _eager(sample, given), _eager(sample, given, wide=True)
            # What a gradient makes of an overflow depends on the order of its terms.
            overflows = family == "extremes" and any(map(_is_beyond_float32, single.values()))
            for key, array in single.items():
                name = key.format(at)
                if name.startswith("d_output"):
                    inputs[name] = array
                else:
                    expected[name] = (
                        at,
                        array,
                        (double or single).get(key, array),
                        overflows and name[0] == "d",
                    )
        for target, executable in executables.items():
            result = executable.run({name: inputs[name] for name in module.inputs})
            for name, (at, *right) in expected.items():
                if fault := _difference(result[name], *right):
                    faults.setdefault(at, f"{name} on {target}, {family} values: {fault}")
    return [Verdict("wrong", faults[at]) if at in faults else Verdict("passes") for at in range(len(samples))]


def _gives_floats(sample):
    return any(y.is_floating_point() for y in _eager(sample, sample.inputs).values())


def _is_beyond_float32(array):
    return array.float().isinf().any() or (array.dtype == torch.float64 and array.isnan().any())


def _filled(tensors, values):
    rng = np.random.default_rng(0)
    return [torch.tensor(rng.choice(values, x.shape), dtype=x.dtype) for x in tensors]


def _eager(sample, inputs, wide=False):
    """Results, seeds and gradients by name, with `{}` for the sample's number; None if torch raises."""
    is_float = inputs[0].is_floating_point()
    inputs = [(x.double() if wide and is_float else x).clone().requires_grad_(is_float) for x in inputs]
    with warnings.catch_warnings(action="ignore"):
        try:
            results = sample([x.clone() for x in inputs], as_oracle=True)
        except Exception:
            try:
                results = sample([x.detach().clone() for x in inputs], as_oracle=True)
            except Exception:
                return None
        arrays = {f"output_{{}}_{i}": y for i, y in enumerate(results)}
        rng = np.random.default_rng(0)
        seeds = {
            i: torch.tensor(rng.integers(4, 12, y.shape) / 8, dtype=y.dtype)
            for i, y in enumerate(results)
            if y.is_floating_point()
        }
        arrays |= {f"d_output_{{}}_{i}": seed for i, seed in seeds.items()}
        tracked = [i for i in seeds if results[i].requires_grad]
        try:
            gradients = torch.autograd.grad(
                [results[i] for i in tracked], inputs, [seeds[i] for i in tracked], allow_unused=True
            )
        except RuntimeError:
            gradients = []
    return arrays | {f"d_x_{{}}_{i}": d.to_dense().clone() for i, d in enumerate(gradients) if d is not None}


def _difference(actual, single, double, is_after_overflow):
    """Each element must be torch's in float32 or in float64, or as close to the second as the first is."""
    # Every float is float32 in the IR, so both sides are brought to the narrower of the two types.
    if single.dtype in (torch.float16, torch.bfloat16):
        actual = torch.tensor(actual).to(single.dtype).float().numpy()
    single, double = (
        (x.float().double() if x.is_floating_point() else x).numpy(force=True) for x in (single, double)
    )
    if actual.shape != single.shape or (actual.dtype.kind == "f") != (single.dtype.kind == "f"):
        return f"{actual.dtype}{actual.shape} for {single.dtype}{single.shape}"
    agrees = np.asarray((actual == single) | (actual == double))
    if single.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            scale = np.abs(double[np.isfinite(double)]).max(initial=1)
            rounding = np.nan_to_num(np.abs(single - double), posinf=0)
            for right in (single, double):
                room = RELATIVE * np.abs(right) + ABSOLUTE * scale + rounding
                agrees = agrees | np.isfinite(right) & (np.abs(actual - right) <= room)
                agrees = agrees | np.isnan(right) & np.isnan(actual)
        if is_after_overflow:
            agrees = agrees | ~np.isfinite(actual) | ~np.isfinite(single)
    if agrees.all():
        return None
    ours, theirs = actual[~agrees], single[~agrees]
    return f"{ours.size} of {agrees.size} differ, as {ours[0]} for {theirs[0]}"
