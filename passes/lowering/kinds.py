"""The kinds of fusion, by name."""

from kohaku_ir.passes.lowering.attention.kind import Attention
from kohaku_ir.passes.lowering.copy import Copy
from kohaku_ir.passes.lowering.gemm.kind import Gemm
from kohaku_ir.passes.lowering.interface import Kind
from kohaku_ir.passes.lowering.vector.kind import Vector
from kohaku_ir.passes.lowering.windows import Window

KINDS: dict[str, Kind] = {
    "gemm": Gemm(),
    "vector": Vector(),
    "copy": Copy(),
    "window": Window(),
    "attention": Attention(),
}
