"""The processor that code is generated for, and the compiler that turns LLVM IR into its machine code."""

import functools
import os
import threading
from pathlib import Path

import attrs
from llvmlite import binding, ir


@attrs.frozen
class Host:
    triple: str
    name: str
    features: str = attrs.field(repr=False)
    lanes: int
    """Floats in a vector register."""
    registers: int
    has_fma: bool
    cache_floats: int
    """What one core's second-level cache holds."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 63


@functools.cache
def this_host() -> Host:
    triple = binding.get_process_triple()
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:
        features = binding.FeatureMap()
    arm = triple.startswith(("aarch64", "arm64"))
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    registers = 32 if arm or lanes == 16 else 16
    has_fma = arm or bool(features.get("fma"))
    name = binding.get_host_cpu_name()
    return Host(triple, name, features.flatten(), lanes, registers, has_fma, _cache_bytes() // 4)


def _cache_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 2048) << 10
    except (OSError, ValueError):
        return 512 << 10


compiling = threading.RLock()
"""Held while LLVM works, and across a fork, so that a child never inherits a half-made kernel."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
    )


class MachineCode:
    """A compiled module. Its addresses are good for as long as this object lives."""

    def __init__(self, module: ir.Module, host: Host) -> None:
        with compiling:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            target = binding.Target.from_triple(host.triple)
            machine = target.create_target_machine(host.name, host.features, opt=2, jit=True)
            parsed = binding.parse_assembly(str(module))
            parsed.verify()
            self.engine = binding.create_mcjit_compiler(parsed, machine)
            self.engine.finalize_object()
            names = [function.name for function in module.functions if not function.is_declaration]
            self.addresses: dict[str, int] = {name: self.engine.get_function_address(name) for name in names}
