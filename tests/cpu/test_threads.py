import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cpu import assert_close, gradient_module, in_order, layer

import kohaku_ir as kir
from kohaku_ir.targets.cpu import forms
from kohaku_ir.targets.cpu.pool import shared_pool

WIDE, STEM = (2, 48, 64, 20, 3, 2, 1), (1, 3, 32, 96, 7, 2, 3)


@pytest.fixture
def kernels(monkeypatch):
    """The convolution kernels that compiling asks for."""
    found, kernel_of = [], forms.kernel_of
    monkeypatch.setattr(forms, "kernel_of", lambda *args: found.append(kernel_of(*args)) or found[-1])
    return found


@pytest.mark.usefixtures("guards", "always_split")
@pytest.mark.parametrize("order", ["row-major", "channels-last"])
@pytest.mark.parametrize("shape", [WIDE, STEM, (1, 256, 128, 4, 3, 1, 1), (3, 64, 64, 40, 3, 1, 1, 64)])
def test_bits_do_not_depend_on_the_threads(shape, order, kernels):
    d, w, geometry = layer(*shape)
    module, inputs = gradient_module(d, w, geometry), {"d": in_order(d, order)}
    results = [kir.compile(module, "cpu", threads=threads).run(inputs)["dx"] for threads in (1, 2, 5)]
    assert kernels[-1].threads > 1
    assert_close(results[0], kir.compile(module, "reference").run(inputs)["dx"])
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_small_work_stays_on_one_thread(kernels):
    kir.compile(gradient_module(*layer(1, 1, 6, 28, 5, 1, 2)), "cpu", threads=8)
    assert kernels[-1].threads == 1


@pytest.mark.usefixtures("always_split")
def test_one_executable_runs_from_several_threads():
    d, w, geometry = layer(*WIDE)
    exe = kir.compile(gradient_module(d, w, geometry), "cpu", threads=2)
    gradients = [in_order(d * scale, ["row-major", "channels-last"][scale % 2]) for scale in range(8)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda d: exe.run({"d": d})["dx"], gradients * 25))
    workers = shared_pool().workers
    for gradient, result in zip(gradients * 25, results, strict=True):
        np.testing.assert_array_equal(result, exe.run({"d": gradient})["dx"])
    assert shared_pool().workers == workers > 0


@pytest.mark.usefixtures("always_split")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_and_compiles_while_its_parent_is_busy():
    d, w, geometry = layer(*WIDE)
    exe = kir.compile(gradient_module(d, w, geometry), "cpu", threads=2)
    expected, stop = exe.run({"d": d})["dx"], threading.Event()

    def keep_running():
        while not stop.is_set():
            exe.run({"d": d})

    def child():
        np.testing.assert_array_equal(exe.run({"d": d})["dx"], expected)
        assert shared_pool().workers == 1
        assert_close(exe.run({"d": in_order(d, "reversed")})["dx"], expected)

    busy = threading.Thread(target=keep_running)
    busy.start()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    stop.set()
    busy.join()
    process.join(60)
    assert process.exitcode == 0


def test_llvm_loads_late_and_the_process_ends_cleanly():
    script = """if True:
        import sys, numpy as np, kohaku_ir as kir
        kir.default_pipeline("cpu")
        assert "llvmlite" not in sys.modules
        b = kir.Builder()
        module = b.finish({"y": b.relu(b.input("x", (1 << 20,)))})
        assert kir.compile(module, "cpu", threads=4).run({"x": np.ones(1 << 20)})["y"].all()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("shape", [WIDE, STEM])
def test_scratch_does_not_grow_with_the_batch(shape):
    def beyond_the_result(batch):
        d, w, geometry = layer(batch, *shape[1:])
        exe = kir.compile(gradient_module(d, w, geometry), "cpu", threads=1)
        tracemalloc.start()
        with ThreadPoolExecutor(1) as fresh_thread:
            dx = fresh_thread.submit(exe.run, {"d": d}).result()["dx"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - dx.nbytes

    assert beyond_the_result(256) <= beyond_the_result(32) * 1.25 < 2 << 20


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(kir.KohakuError, match="threads"):
        kir.compile(gradient_module(*layer(*WIDE)), "cpu", threads=threads)
