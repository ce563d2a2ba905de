"""Training steps, against torch's autograd and optimizers."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support.same_masks import errors_of_a_step
from torch import nn

import kohaku_ir as kir

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.5}),
]


class Classifier(nn.Module):
    """With batch norm, an embedding that is tied to the head, and frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.embedding, self.head = nn.Embedding(5, 8), nn.Linear(8, 5)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Parameter(torch.rand(8), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x, ids, labels):
        features = self.norm(self.conv(x)).tanh().mean((2, 3)) * self.frozen + self.embedding(ids)
        return nn.functional.cross_entropy(self.head(features), labels, ignore_index=3)


def batch():
    return {"x": torch.randn(8, 2, 4, 4), "ids": torch.randint(5, (8,)), "labels": torch.arange(8) % 5}


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model = Classifier()
    return model, kir.from_torch(model, batch(), trainable=True)


def train_both(model, exe, name, options, steps):
    model = copy.deepcopy(model)
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        if step == steps // 2:
            exe.state["optimizer.lr"] = optimizer.param_groups[0]["lr"] = options["lr"] / 3
        inputs = batch()
        optimizer.zero_grad()
        (loss := model(**inputs)).backward()
        optimizer.step()
        losses.append((exe.run(inputs)["output"], loss.item()))
    return model, np.array(losses).T


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_ten_steps_match_torch(classifier, target, name, options):
    model, module = classifier
    step = kir.training_step(module, optimizer=getattr(kir.optim, name)(**options))
    exe = kir.compile(kir.parse(str(step)), target)
    trained, (ours, theirs) = train_both(model, exe, name, options, 10)
    np.testing.assert_allclose(ours, theirs, 2e-5)
    for key, expected in trained.state_dict().items():
        np.testing.assert_allclose(exe.state[key], expected, 1e-4, 2e-6, err_msg=key)
    assert exe.state["optimizer.step"] == 10


@pytest.fixture(scope="module")
def on_the_tpu(classifier):
    return kir.compile(kir.training_step(classifier[1], optimizer=kir.optim.AdamW(**OPTIMIZERS[-1][1])))


def test_the_tpu_follows_torch_and_its_weights_load_back(classifier, on_the_tpu):
    model, exe = classifier[0], on_the_tpu
    exe.reset()
    trained, (ours, theirs) = train_both(model, exe, *OPTIMIZERS[-1], 10)
    np.testing.assert_allclose(ours, theirs, 0.02)
    loaded = Classifier()
    loaded.load_state_dict({key: torch.from_numpy(exe.state[key]) for key in loaded.state_dict()})
    for key, first in model.state_dict().items():
        error, change = (loaded.state_dict()[key] - each for each in (trained.state_dict()[key], first))
        assert error.float().norm() <= 0.1 * change.float().norm(), key
    report = exe.estimate()
    assert min(report.parts.values()) > 0
    assert "tensor.relayout" not in [layer.name for layer in report.layers]


def test_training_resumes_to_the_bit_and_a_step_replays(on_the_tpu, tmp_path):
    from kohaku_ir.targets.tpu import cases

    exe, inputs = on_the_tpu, batch()
    exe.run(inputs)
    exe.save(tmp_path / "step.kexe")
    exe.export(tmp_path / "step.json", inputs)
    assert not cases.replay(cases.load_case(tmp_path / "step.json")).mismatches
    twin = kir.load_executable(tmp_path / "step.kexe")
    assert exe.run(inputs)["output"] == twin.run(inputs)["output"]
    assert all((exe.state[key] == twin.state[key]).all() for key in exe.state)


def test_a_label_out_of_range_changes_nothing(on_the_tpu):
    before = dict(on_the_tpu.state)
    for label in (5, -1):
        with pytest.raises(kir.KohakuError, match="outside"):
            on_the_tpu.run(batch() | {"labels": np.full(8, label)})
    assert all((on_the_tpu.state[key] == before[key]).all() for key in before)


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.maxpool, self.second = nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 8, 3, 2, 1)

    def forward(self, x):
        return self.second(self.maxpool(self.first(x).relu())).flatten(1)


def test_gradients_pass_batch_norm_a_relu_and_a_pool():
    torch.manual_seed(0)
    inputs = {"x": torch.randn(4, 3, 8, 8), "labels": torch.randint(32, (4,))}
    errors = errors_of_a_step(Stem(), inputs, "high")
    assert len(errors) == 5 and max(errors.values()) < 0.04, errors


def linear(optimizer, target="tpu", first=1.0):
    """The gradient is the input."""
    b = kir.Builder()
    loss = b.sum(b.mul(b.state("w", np.full(16, first)), b.input("g", (16,))))
    return kir.compile(kir.training_step(b.finish({"output": loss}), optimizer=optimizer), target)


@pytest.mark.parametrize("target", ["interp", "tpu"])
@pytest.mark.parametrize(("first", "lr"), [(1.0, 2e-6), (0.0, 2e-8)])
def test_updates_far_below_the_resolution_add_up(target, first, lr):
    exe, g = linear(kir.optim.SGD(lr), target, first), np.linspace(0.5, 2, 16)
    for _ in range(40):
        exe.run({"g": g})
    np.testing.assert_allclose(first - exe.state["w"], 40 * lr * g, 0.03)


def test_adam_keeps_its_moments_of_tiny_and_huge_gradients():
    exe, g = linear(kir.optim.Adam(0.01)), np.float16(np.geomspace(1e-7, 10, 16))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(50):
            exe.run({"g": g})
    g = g.astype(float)
    np.testing.assert_allclose(exe.state["optimizer.w.exp_avg_sq"], (1 - 0.999**50) * g**2, 0.01)
    np.testing.assert_allclose(1 - exe.state["w"], 0.5 * g / (g + 1e-8), 0.01)


@pytest.mark.parametrize(("target", "huge"), [("tpu", 1000), ("cpu", np.nan), ("reference", np.inf)])
def test_a_step_that_overflows_changes_only_the_scale(target, huge):
    exe, g = linear(kir.optim.SGD(0.01, momentum=0.9), target), np.ones(16)
    exe.run({"g": g})
    before = dict(exe.state)
    with warnings.catch_warnings(action="ignore"):
        exe.run({"g": np.r_[g[1:], huge]})
    changed = {key: exe.state[key] / before[key] for key in before if (exe.state[key] != before[key]).any()}
    assert changed == {"optimizer.loss_scale": 1 / 16, "optimizer.applied_lr": 0}
    for _ in range(6):
        exe.run({"g": g})
    assert exe.state["optimizer.step"] == 7 and exe.state["optimizer.loss_scale"] == 1024


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(8, 64))

    def forward(self, y):
        dropped = nn.functional.dropout(self.w, 0.25, self.training)
        return {"loss": nn.functional.mse_loss(dropped, y), "dropped": dropped}


def test_dropout_draws_new_masks_that_are_the_same_on_every_target():
    module = kir.from_torch(Dropping(), (torch.zeros(8, 64),), trainable=True)
    step, y = kir.training_step(module, "loss", optimizer=kir.optim.SGD(1.0)), {"y": np.zeros((8, 64))}
    tpu, reference = kir.compile(step), kir.compile(step, "reference")
    first = tpu.run(y)["dropped"]
    np.testing.assert_allclose(first, reference.run(y)["dropped"], 1e-3)
    assert 0.2 < (first == 0).mean() < 0.3 and first.max() == pytest.approx(4 / 3, 1e-3)
    np.testing.assert_allclose(1 - tpu.state["w"], 2 * first * 4 / 3 / 512, 0.01)
    assert ((tpu.run(y)["dropped"] == 0) != (first == 0)).any()
    with pytest.raises(kir.KohakuError, match=r"model.eval\(\)"):
        kir.from_torch(Dropping(), (torch.zeros(8, 64),))


def test_grad_takes_the_names_of_parameters(classifier):
    model, module = classifier
    model, inputs = copy.deepcopy(model), batch()
    model(**inputs).backward()
    result = kir.compile(kir.grad(module, ["conv.weight", "head.weight"]), "reference").run(
        inputs | {"d_output": 1}
    )
    np.testing.assert_allclose(result["d_conv.weight"], model.conv.weight.grad, 1e-4, 1e-6)
    np.testing.assert_allclose(result["d_head.weight"], model.head.weight.grad, 1e-4, 1e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_with_weights_over_planes(reduction):
    loss = nn.CrossEntropyLoss(torch.rand(4), ignore_index=-100, reduction=reduction, label_smoothing=0.1)
    x, labels = torch.randn(2, 4, 3, 3), torch.randint(4, (2, 3, 3)).index_fill(1, torch.tensor(1), -100)
    result = kir.compile(kir.from_torch(loss, (x, labels)), "reference").run({"input": x, "target": labels})
    np.testing.assert_allclose(result["output"], loss(x, labels), 1e-5)


def test_mistakes_are_named(classifier):
    sgd, b = kir.optim.SGD(), kir.Builder()
    x, w = b.input("x", (4,)), b.state("w", np.ones(4))
    module = b.finish({"y": b.mul(x, w), "apart": b.sum(x)})
    for mistake, message in [
        (lambda: kir.training_step(module, optimizer=sgd), "output"),
        (lambda: kir.training_step(module, "y", optimizer=sgd), "one float"),
        (lambda: kir.training_step(module, "apart", optimizer=sgd), "depends on no parameter"),
        (lambda: kir.training_step(module, "apart", optimizer="sgd"), "kir.optim"),
        (
            lambda: kir.training_step(kir.training_step(classifier[1], optimizer=sgd), optimizer=sgd),
            "already",
        ),
        (lambda: kir.optim.Adam(lr=-1), "lr must be"),
        (lambda: kir.optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: kir.optim.SGD(nesterov=True), "momentum"),
    ]:
        with pytest.raises(kir.KohakuError, match=message):
            mistake()
