"""A choreography pass."""

from collections import Counter

import kohaku_ir as kir
from kohaku_ir.dialects import choreo


@kir.register_pass("double-buffer")
def double_buffer(module: kir.Module, ctx: kir.Context) -> None:
    """Give each one-page operand buffer a second page, if it fits, so that loads overlap multiplies."""
    capacity = ctx.machine.l1_banks * ctx.machine.bank_entries
    for section in module.walk(choreo.Section):
        buffers = [op for op in section.body if isinstance(op, choreo.Fifo) and op.space in ("a", "b")]
        used: Counter[tuple[str, str]] = Counter()
        for buffer in buffers:
            used[buffer.site, buffer.space] += buffer.depth * buffer.page_tiles
        for buffer in buffers:
            if buffer.depth == 1 and used[buffer.site, buffer.space] + buffer.page_tiles <= capacity:
                used[buffer.site, buffer.space] += buffer.page_tiles
                ctx.rewriter.update(buffer, depth=2)
