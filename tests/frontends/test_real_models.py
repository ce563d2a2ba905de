"""Published transformers, through the tensor passes, on the reference target."""

from pathlib import Path

import numpy as np
import torch
import transformers
from support.hub import hub_file
from support.onnx_models import run_onnxruntime
from support.random_graphs import relative_error

import kohaku_ir as kir
from kohaku_ir.passes.pipelines import TENSOR_PASSES


def pretrained(kind, repository):
    hub_file(repository, "config.json")
    return kind.from_pretrained(Path(hub_file(repository, "model.safetensors")).parent).eval()


def test_minilm_as_published():
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 9000, (2, 12))
    mask = (np.arange(12) < [[12], [7]]).astype(np.int64)
    inputs = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}
    module = kir.load(path, {"input_ids": ids.shape})
    result = kir.compile(module, "reference", pipeline=TENSOR_PASSES).run(inputs)
    assert relative_error(result["last_hidden_state"], run_onnxruntime(path, inputs)[0]) < 1e-5
    assert len(list(kir.Pipeline(["recognize-gelu"]).run(module).walk("tensor.gelu"))) == 6


def test_distilgpt2_with_padding():
    model = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    ids = torch.tensor([[464, 3139, 286, 4881, 318, 50256]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 50256).long()}
    exe = kir.compile(kir.from_torch(model, (), inputs), "reference", pipeline=TENSOR_PASSES)
    assert relative_error(exe.run(inputs)["logits"], model(**inputs).logits.detach().numpy()) < 1e-5
    *_, head = exe.module.walk("tensor.matmul")
    assert head.origin == "lm_head" and abs(head.b.data.array.mean(1, dtype=float)).max() < 1e-6


def test_vit_and_its_input_gradient():
    model = pretrained(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    # Two of its twelve equal blocks.
    (blocks,) = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    del blocks[2:]
    torch.manual_seed(0)
    image, d = torch.randn(1, 3, 224, 224, requires_grad=True), torch.randn(1, 1000)
    exe = kir.compile(kir.grad(kir.from_torch(model, (image,))), "reference", pipeline=TENSOR_PASSES)
    result, logits = exe.run({"pixel_values": image, "d_logits": d}), model(image).logits
    assert relative_error(result["logits"], logits.detach().numpy()) < 1e-4
    assert relative_error(result["d_pixel_values"], torch.autograd.grad(logits, image, d)[0].numpy()) < 1e-4
