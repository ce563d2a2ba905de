"""What proving a choreography costs: as loops get longer, and for ResNet-18 forward and backward.

    python benchmarks/verifier.py [--resnet]

Times are CPU seconds, the best of several, each with no proof kept from before.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import kohaku_ir as kir
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.safety.proof.sections import forget_proofs

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import double_buffered_matmul
import multicast_matmul
import variable_length


def lowered(module):
    with kir.without_proofs():
        return kir.default_pipeline("tpu").run(module)


def compiled_relu(rows):
    b = kir.Builder()
    return lowered(b.finish({"y": b.relu(b.input("x", (rows, 4096)))}))


def executed_ops(module):
    return sum(call.section.length for call in invocations(module))


def seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def verify_seconds(module, repeats):
    """To check that it is well formed, and then to prove it."""
    forms, proofs = [], []
    for _ in range(repeats):
        fresh = kir.parse(str(module))
        forget_proofs()
        with kir.without_proofs():
            forms.append(seconds(partial(kir.verify, fresh)))
        proofs.append(seconds(partial(kir.verify, fresh)))
    return min(forms), min(proofs)


def longer_loops():
    programs = {
        "double-buffered matmul, inner loop": lambda n: double_buffered_matmul.build(2, 64 * n),
        "double-buffered matmul, outer loop": lambda n: double_buffered_matmul.build(64 * n, 8),
        "multicast matmul on four clusters": lambda n: multicast_matmul.build(4, 64 * n),
        "a loop whose length is an input": lambda n: variable_length.build(32 * 64 * n),
        "compiled ReLU on four cores": lambda n: compiled_relu(128 * n),
    }
    print(f"{'program':36} {'ops run':>9} {'ms':>6} {'1,000 times':>12} {'ms':>6} {'ratio':>6}")
    for name, build in programs.items():
        short, long = build(1), build(1000)
        base, longer = (1000 * sum(verify_seconds(module, 7)) for module in (short, long))
        counts = executed_ops(short), executed_ops(long)
        print(f"{name:36} {counts[0]:9,} {base:6.1f} {counts[1]:12,} {longer:6.1f} {longer / base:6.2f}")


def resnet():
    import resnets

    model = kir.load(resnets.onnx_file(18))
    module = lowered(kir.grad(model, wrt=list(model.inputs)))
    form, proof = verify_seconds(module, 3)
    calls, ops = len(list(invocations(module))), len(list(module.walk()))
    print(
        f"ResNet-18 forward and backward: {calls} calls, {ops:,} ops that run {executed_ops(module):,} times"
    )
    print(f"  well formed {form:.2f} s, proved {proof:.2f} s")
    kir.verify(module)
    twin = module.copy()
    print(
        f"  a copy of it, as after a pass that changes no section: {seconds(partial(kir.verify, twin)):.2f} s"
    )
    certificate = kir.certify(module)
    print(f"  re-checking its certificate {seconds(partial(certificate.recheck, module)):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", action="store_true", help="needs the extras of the examples")
    arguments = parser.parse_args()
    longer_loops()
    if arguments.resnet:
        resnet()
