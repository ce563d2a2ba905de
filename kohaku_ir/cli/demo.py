"""`kohaku-ir demo`"""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import kohaku_ir as kir
from kohaku_ir.cli.console import print_json, print_report
from kohaku_ir.cli.options import Json
from kohaku_ir.debug.numbers import NumbersChanged, relative_error
from kohaku_ir.demo import MODEL, digits
from kohaku_ir.draw import rendering
from kohaku_ir.runtime import summary
from kohaku_ir.support.archives import npy_bytes
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import reserve_outputs, write_files

_SHADES = " .:-=+*#%@"
_LOGITS_TOLERANCE = 0.06
# Rounding flips some ReLU masks, so the gradient is compared by direction and not element by element.
_LEAST_COSINE = 0.9


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the diagram and the model go.")
    ] = Path("out"),
    count: Annotated[int, typer.Option(min=1, max=100, help="How many digits to classify.")] = 20,
    machine: Annotated[str, typer.Option(metavar="NAME", help="6+4, 2+2 or a .toml file.")] = "6+4",
    as_json: Json = False,
) -> None:
    """Classify digits and compute a saliency map on the simulated TPU.

    The model is a small residual CNN that ships with the package. Results are compared with the
    float64 reference target, and the compiled program is drawn.

    \b
    Examples:
      kohaku-ir demo
      kohaku-ir demo --machine 2+2 --count 100 -o results
    """
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KohakuError(f"cannot make the folder {output}: {error.strerror}; choose one with -o") from error
    diagram = output / ("digits.svg" if rendering.can_render() else "digits.dot")
    model_copy, first_digit = output / "digits.onnx", output / "digit.npy"
    reserve_outputs(diagram, model_copy, first_digit)
    images, labels = (array[:count] for array in digits())
    print("Compiling. The very first run also compiles the simulator's kernels.", file=sys.stderr)
    module = kir.load(MODEL)
    on_tpu, exactly = kir.compile(module, machine=machine), kir.compile(module, "reference")
    logits, expected = (
        np.concatenate([exe.run({"x": x})["logits"] for x in images]) for exe in (on_tpu, exactly)
    )
    classes = logits.argmax(1)

    with_gradient = kir.grad(module, wrt=["x"])
    inputs = {"x": images[0], "d_logits": np.eye(10, dtype=np.float32)[classes[:1]]}
    executable = kir.compile(with_gradient, machine=machine)
    result = executable.run(inputs)
    saliency, exact = result["d_x"], kir.compile(with_gradient, "reference").run(inputs)["d_x"]

    error_of_logits = relative_error(logits, expected)
    cosine = float(np.vdot(saliency, exact) / np.linalg.norm(saliency) / np.linalg.norm(exact))
    rendering.save_diagram(kir.to_dot(executable.module, report=result.report).source, diagram)
    write_files({model_copy: MODEL.read_bytes(), first_digit: npy_bytes(images[0])})

    right, agreeing = int((classes == labels).sum()), int((classes == expected.argmax(1)).sum())
    if as_json:
        figures = {
            "digits": count,
            "right": right,
            "same_as_reference": agreeing,
            "logits_error": error_of_logits,
        }
        print_json(
            figures | {"saliency_cosine": cosine, "diagram": str(diagram)} | summary.as_dict(result.report)
        )
    else:
        print(f"\nlabels        {' '.join(map(str, labels))}\nsimulated TPU {' '.join(map(str, classes))}")
        print(
            f"{right} of {count} right, {agreeing} as the reference; "
            f"the logits differ by {error_of_logits:.1%}\n"
        )
        print(f"{'the first digit':36}saliency, cosine {cosine:.3f} with the reference")
        for left, beside in zip(_shaded(images[0]), _shaded(saliency), strict=True):
            print(f"{left}    {beside}".rstrip())
        print("\nForward and backward, in one program:\n")
        print_report(result.report)
        print(
            f"\nThe compiled program is drawn in {diagram}"
            + (f"; {rendering.NO_DOT}" if diagram.suffix == ".dot" else "")
        )
        print(f"Next: kohaku-ir run {model_copy} --input x={first_digit}")
    if not (error_of_logits <= _LOGITS_TOLERANCE and cosine >= _LEAST_COSINE):
        raise NumbersChanged(
            "the simulated TPU is further from the reference than its number formats explain"
        )


def _shaded(image: np.ndarray) -> list[str]:
    magnitude = np.abs(image[0, 0])
    levels = np.rint(magnitude / (magnitude.max() or 1) * (len(_SHADES) - 1)).astype(int)
    return ["".join(2 * _SHADES[level] for level in row) for row in levels]
