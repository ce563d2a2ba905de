"""`torch.compile(model, backend="kohaku_ir")`, against eager mode."""

import copy
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
import torch
from support.lowered import error
from torch import nn
from torch.nn import functional

import kohaku_ir as kir
from kohaku_ir.frontends.torch import record_runs

GROUP = "torch_dynamo_backends"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, target="reference", **options):
    """Through the entry point as it is declared, which an older editable install would not have yet."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    entry = importlib.metadata.EntryPoint("kohaku_ir", project["entry-points"][GROUP]["kohaku_ir"], GROUP)
    backend = "kohaku_ir" if "kohaku_ir" in torch.compiler.list_backends() else entry.load()
    return torch.compile(model, backend=backend, options={"target": target}, **options)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def test_an_ordinary_training_loop_on_the_tpu():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    twin, x, labels = copy.deepcopy(model), torch.randn(16, 16), torch.arange(16) % 4

    def train(forward, parameters):
        optimizer, losses = torch.optim.SGD(parameters, 0.5), []
        for _ in range(4):
            optimizer.zero_grad()
            # Only a scaled seed keeps gradients this small within FP16.
            losses.append(functional.cross_entropy(forward(x), labels))
            (losses[-1] * 1e-5).backward()
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad *= 1e5
            optimizer.step()
        return flat(losses)

    with record_runs() as runs:
        losses = train(compiled(model, "tpu"), model.parameters())
    assert error(losses, train(twin, twin.parameters())) < 0.01 and losses[-1] < 0.9 * losses[0]
    assert [run.kind for run in runs] == ["forward", "backward"] * 4
    assert len({run.executable for run in runs}) == 2
    assert {"0.grad", "2.grad"} <= {layer.name for layer in runs[1].report.layers}


def test_layers_with_saved_values_buffers_and_random_numbers():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Dropout(0.3), nn.ConvTranspose2d(4, 4, 2, 2), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(2)),
        nn.LayerNorm((2, 2)),
    )
    twin, x, d, results = copy.deepcopy(model), torch.randn(2, 2, 6, 6), torch.randn(2, 4, 2, 2), []
    for each in (compiled(model, fullgraph=True), twin):
        torch.manual_seed(1)
        y = each(x)
        results.append(flat([y, *torch.autograd.grad(y, list(each.parameters()), d), *each.buffers()]))
    assert error(*results) < 1e-5


def test_new_sizes_and_numbers_never_lead_back_to_eager_mode():
    def function(x, scale):
        x.mul_(2)
        return (x.tanh() * scale).t(), x[1:]

    run = compiled(function)
    with record_runs() as runs, torch._dynamo.config.patch(recompile_limit=1):
        for rows, scale in ((2, 0.5), (3, 0.5), (4, 1.5)):
            x = torch.randn(rows, 3)
            expected, actual = function(x.clone(), scale), run(x, scale)
            torch.testing.assert_close(actual, expected, check_stride=True)
            assert actual[1].data_ptr() == x[1].data_ptr()
    assert [run.kind for run in runs] == ["inference"] * 3


def test_a_recurrent_layer_is_not_left_to_eager_mode():
    layer, x = nn.GRU(3, 4), torch.randn(2, 1, 3)
    with record_runs() as runs, torch.no_grad():
        torch.testing.assert_close(compiled(layer)(x), layer(x))
    assert len(runs) == 1


def test_what_cannot_run_is_an_error():
    with torch._dynamo.config.patch(suppress_errors=True):
        with pytest.raises(kir.KohakuError, match=r"inference graph .* aten\.linalg_inv_ex"):
            compiled(lambda x: torch.linalg.inv(x))(torch.eye(2))
        with pytest.raises(kir.KohakuError, match="unknown target"):
            compiled(lambda x: x + 1, "gpu")(torch.eye(2))


def test_a_graph_break_warns():
    def function(x):
        y = x.tanh()
        return y + 1 if y.sum() > 0 else y

    with pytest.warns(kir.KohakuWarning, match="breaks the graph at .*test_torch_compile.py"):
        torch.testing.assert_close(compiled(function)(torch.ones(2)), function(torch.ones(2)))
