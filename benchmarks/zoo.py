"""A zoo of models on the simulated TPU, each brought in as a user would bring it.

    python benchmarks/zoo.py [NAME ...]

The error is the relative L2 of the first output, on one input, against torch or, for ONNX, onnxruntime.
Models with a star have random weights. Only convolutions differ between the precisions.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from networks import PHOTOGRAPHS, MobileNet
from torch import nn

import kohaku_ir as kir

# `networks` has put the examples and the tests' support on the path, and taken this folder off it.
# isort: split
import minilm
import resnets
import transformers
from support.lowered import error
from support.onnx_models import run_onnxruntime
from support.onnx_quantised import exported, quantised
from support.transformer_checks import TEXT

PHOTOGRAPH = PHOTOGRAPHS[0]
FOLDER = tempfile.TemporaryDirectory()


def from_file(path, inputs):
    shapes = {name: array.shape for name, array in inputs.items()}
    return kir.load(path, shapes), inputs, run_onnxruntime(path, inputs, optimised=False)[0]


def from_torch(model, **inputs):
    inputs = {name: torch.as_tensor(array) for name, array in inputs.items()}
    with torch.no_grad():
        result = model.eval()(**inputs)
    return (
        kir.from_torch(model, (), inputs),
        inputs,
        (result if torch.is_tensor(result) else result[0]).numpy(),
    )


def as_bytes(path, form, samples):
    link = Path(FOLDER.name) / Path(path).name
    link.unlink(missing_ok=True)
    link.symlink_to(path)
    return quantised(link, form, samples, signed=form != "dynamic", per_channel=True)


def quantised_resnet(form):
    path = as_bytes(resnets.onnx_file(), form, [{"x": x} for x in PHOTOGRAPHS[1:]])
    return from_file(path, {"x": PHOTOGRAPH})


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 256, 2), nn.Linear(256, 32)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def lstm():
    x = torch.randn(50, 4, 80)
    return from_file(exported(Recurrent().eval(), x, Path(FOLDER.name) / "lstm.onnx"), {"x": x.numpy()})


def video():
    """The first four stages of Tran et al.'s C3D, at half their width."""
    layers = []
    for into, out, pool in ((3, 32, (1, 2, 2)), (32, 64, 2), (64, 128, 2), (128, 256, 2)):
        layers += [nn.Conv3d(into, out, 3, padding=1), nn.ReLU(), nn.MaxPool3d(pool)]
        nn.init.kaiming_normal_(layers[-3].weight)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(256, 101))
    return from_torch(model, input=torch.randn(1, 3, 8, 56, 56))


def distilgpt2():
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    return from_torch(transformers.AutoModelForCausalLM.from_pretrained(name), input_ids=ids)


def decoder(config, **sizes):
    sizes |= {"vocab_size": 1000, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(config(**sizes))
    return from_torch(model, input_ids=torch.randint(1000, (1, 128)), position_ids=torch.arange(7, 135)[None])


def image_model(kind, name, **inputs):
    return from_torch(kind.from_pretrained(name), pixel_values=PHOTOGRAPH, **inputs)


def swin():
    model = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
    return from_torch(model, pixel_values=PHOTOGRAPH)


def detr():
    backbone = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2)
    mask = (torch.arange(224) < 160).long().expand(1, 224, 224)
    return from_torch(transformers.DetrForObjectDetection(config), pixel_values=PHOTOGRAPH, pixel_mask=mask)


def sentences(form=None):
    path = minilm.onnx_file() if form is None else as_bytes(minilm.onnx_file(), form, [])
    return from_file(path, minilm.tokenize(minilm.SENTENCES))


MODELS = {
    "resnet18": ("ResNet-18, ONNX", lambda: from_file(resnets.onnx_file(), {"x": PHOTOGRAPH})),
    "resnet18-qdq": ("ResNet-18, int8 ONNX in the QDQ form", lambda: quantised_resnet("qdq")),
    "resnet18-operator": ("ResNet-18, int8 ONNX in the operator form", lambda: quantised_resnet("operator")),
    "resnet50": ("ResNet-50, ONNX", lambda: from_file(resnets.onnx_file(50), {"x": PHOTOGRAPH})),
    "mobilenet": ("MobileNetV2*", lambda: from_torch(MobileNet(), x=PHOTOGRAPH)),
    "c3d": ("a 3-D network* on 8 frames of 56x56", video),
    "lstm": ("an LSTM* of 2 layers of 256, ONNX, 4 x 50 steps", lstm),
    "minilm": ("MiniLM, ONNX, 6 x 20 tokens", sentences),
    "minilm-dynamic": ("MiniLM, uint8 ONNX in the dynamic form", lambda: sentences("dynamic")),
    "distilgpt2": ("distilgpt2, 128 tokens", distilgpt2),
    "llama": (
        "a Llama* of 2 layers of 512, 128 tokens with `position_ids`",
        lambda: decoder(transformers.LlamaConfig, hidden_size=512, intermediate_size=1408),
    ),
    "mixtral": (
        "a Mixtral* of 2 layers of 256, 2 of 8 experts, 128 tokens",
        lambda: decoder(transformers.MixtralConfig, hidden_size=256, intermediate_size=512),
    ),
    "dinov2": ("DINOv2-small", lambda: image_model(transformers.AutoModel, "facebook/dinov2-small")),
    "swin": ("Swin-T*", swin),
    "detr": ("a DETR* on ResNet-18, 2 + 2 layers, with a pixel mask", detr),
}


def cells(module, inputs, expected, precision):
    start = time.process_time()
    executable = kir.compile(module, precision=precision)
    seconds = time.process_time() - start
    result = executable.run(inputs)
    report, found = result.report, next(iter(result.values()))
    return (
        f"{error(found, expected):.1%} | {report.total_cycles:,} | {report.share_of_peak:.1%} | {seconds:.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*MODELS], metavar="NAME", help=", ".join(MODELS))
    names = parser.parse_args().names
    if not set(names) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    print("| model | error | cycles | of peak | compile, s | fast: error | cycles | of peak | compile, s |")
    print("|---|" + "---:|" * 8)
    refused = False
    for name in names:
        title, make = MODELS[name]
        torch.manual_seed(0)
        try:
            module, inputs, expected = make()
            high = cells(module, inputs, expected, "high")
            has_convolutions = len(list(module.walk("tensor.conv2d"))) > 1
            fast = cells(module, inputs, expected, "fast") if has_convolutions else " | | |"
            print(f"| {title} | {high} | {fast} |".replace("*", r"\*"), flush=True)
        except kir.KohakuError as cause:
            print(f"{name}: {cause}", file=sys.stderr, flush=True)
            refused = True
    sys.exit(refused)


if __name__ == "__main__":
    main()
