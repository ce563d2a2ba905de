"""PyTorch's reading and writing at indices, and the models that need them, on the machine."""

import numpy as np
import pytest
import torch
import transformers

import kohaku_ir as kir

BLOCK = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
BLOCK |= {"num_key_value_heads": 1, "vocab_size": 32, "initializer_range": 0.15}
IDS = torch.tensor([[3, 30, 7, 19]])


class Writes(torch.nn.Module):
    def forward(self, x, rows, mask):
        y = x.clone()
        y[mask] = 2.0
        y[rows[:2]] = x[:2] * 2
        return {
            "assigned": y,
            "added": x.index_add(0, rows, x),
            "largest": x.scatter_reduce(1, rows[:, None].expand(4, 2), x[:, 2:], "amax"),
            "windows": x.unfold(1, 2, 1),
            "strided": x.as_strided((3, 2), (4, 1), 1),
            "chosen": x.gather(1, x.argmax(1, keepdim=True)),
        }


@pytest.mark.filterwarnings("ignore::kohaku_ir.KohakuWarning")
def test_writes_and_their_gradients_are_exact():
    x = (torch.arange(16.0).reshape(4, 4) * 7 % 16 - 8).requires_grad_()
    example = {"x": x, "rows": torch.tensor([3, 1, 3, 0]), "mask": x < -4}
    expected = Writes()(**example)
    seeds = {name: torch.arange(y.numel()).reshape(y.shape) / 2 for name, y in expected.items()}
    (expected["d_x"],) = torch.autograd.grad(list(expected.values()), x, list(seeds.values()))
    module = kir.grad(kir.from_torch(Writes(), example))
    inputs = example | {f"d_{name}": seed for name, seed in seeds.items()}
    for target in ("cpu", "tpu"):
        exe = kir.compile(module, target)
        result = exe.run(inputs)
        for name, y in expected.items():
            np.testing.assert_array_equal(result[name], y.detach(), name)
        with pytest.raises(kir.KohakuError, match="index 4 is outside"):
            exe.run(inputs | {"rows": [3, 1, 4, 0]})


def swin():
    config = transformers.SwinConfig(
        image_size=4, patch_size=1, embed_dim=16, depths=[2], num_heads=[1], window_size=2, mlp_ratio=1
    )
    config.initializer_range = 0.15
    return transformers.SwinModel(config, add_pooling_layer=False), {"pixel_values": torch.randn(1, 3, 4, 4)}


def mixture_with_positions():
    """Mixtral is Llama with experts. Angles this large would be off by whole turns in FP16."""
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**BLOCK, num_local_experts=4))
    return model, {"input_ids": IDS, "position_ids": torch.arange(4)[None] + 20_001}


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=0, encoder_attention_heads=1
    )
    config.encoder_ffn_dim, config.init_std = 32, 0.15
    mask = torch.ones(1, 16, 16, dtype=torch.int64)
    mask[..., 12:] = 0
    return transformers.DetrModel(config), {"pixel_values": torch.randn(1, 3, 16, 16), "pixel_mask": mask}


class Predicting(torch.nn.Module):
    def __init__(self, model, output):
        super().__init__()
        self.model, self.output = model, output

    def forward(self, inputs):
        scores = self.model(**inputs)[self.output]
        return {"scores": scores, "best": scores.argmax(-1)}


@pytest.mark.filterwarnings("ignore::kohaku_ir.KohakuWarning")
@pytest.mark.parametrize(
    "build, output",
    [(swin, "last_hidden_state"), (mixture_with_positions, "logits"), (detr, "encoder_last_hidden_state")],
)
def test_models_that_end_in_argmax(build, output):
    torch.manual_seed(0)
    inner, inputs = build()
    model = Predicting(inner, output).eval()
    module = kir.from_torch(model, (inputs,))
    expected = model(inputs)["scores"].detach().numpy()
    for target, tolerance in (("reference", 1e-3), ("tpu", 0.06)):
        result = kir.compile(module, target).run({f"inputs_{name}": x for name, x in inputs.items()})
        assert np.linalg.norm(result["scores"] - expected) < tolerance * np.linalg.norm(expected)
        np.testing.assert_array_equal(result["best"], result["scores"].argmax(-1), strict=True)
