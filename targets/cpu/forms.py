"""Picks the form and the register block of a correlation or a weight gradient, and compiles it."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
from llvmlite import ir

from kohaku_ir.targets.cpu import channels, columns, costs, taps
from kohaku_ir.targets.cpu.bands import share
from kohaku_ir.targets.cpu.channels import Channels
from kohaku_ir.targets.cpu.channels_code import emit_channels
from kohaku_ir.targets.cpu.columns import Columns
from kohaku_ir.targets.cpu.columns_code import emit_columns
from kohaku_ir.targets.cpu.correlation import Correlation
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.kernel import Kernel, compiled
from kohaku_ir.targets.cpu.taps_code import emit_taps

Form = Channels | Columns
EMITTERS: dict[type, Callable[[Any], ir.Module]] = {Channels: emit_channels, Columns: emit_columns}


def candidates(host: Host, problem: Correlation) -> list[Form]:
    return [*channels.candidates(host, problem), *columns.candidates(host, problem)]


@functools.lru_cache(maxsize=1024)
def cheapest(host: Host, problem: Correlation, packs_each_run: bool) -> tuple[Form, float]:
    """The form decides the order of each sum, so the number of threads has no say in it."""
    found = candidates(host, problem)
    priced = [
        (form, form.cycles() + (form.packing.cycles + costs.CALL if packs_each_run else 0)) for form in found
    ]
    if packs_each_run:
        packing = [attrs.evolve(form, packs_weights=True) for form in found if isinstance(form, Channels)]
        priced += [(form, form.cycles()) for form in packing]
    return min(priced, key=lambda pair: pair[1])


@functools.lru_cache(maxsize=256)
def kernel_of(form: Form, threads: int) -> Kernel:
    """It takes the source, the weights and the target."""
    chunk, threads = share(
        form.whole, form.chunk, lambda box: attrs.evolve(form, chunk=box).cycles(), threads
    )
    form = attrs.evolve(form, chunk=chunk)
    code = compiled(EMITTERS[type(form)], form, form.host)
    return Kernel(code, form.whole.tasks(chunk), form.cycles(), threads, form.scratch_floats, form.tables())


@functools.lru_cache(maxsize=256)
def weight_gradient_kernel(host: Host, problem: taps.WeightGradient, threads: int) -> Kernel:
    """It takes the gradient, the source and the target."""
    form = min((each.divided(1) for each in taps.candidates(host, problem)), key=taps.Taps.cycles)
    threads = costs.worthwhile_threads(form.cycles(), threads)
    form = form.divided(threads)
    code = compiled(emit_taps, form, host)
    return Kernel(code, form.tasks, form.cycles(), threads, form.scratch_floats, form.tables())
