"""Makes sections equal that differ only in where they start to read, as the steps of a recurrence do."""

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import extremes
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.plan_memory import ALIGNMENT


@register_pass("hoist-bases")
def hoist_bases(module: Module, ctx: Context) -> None:
    """Move the offset that all reads of a parameter share from the section to its calls' bases."""
    for section in [op for op in module.body if isinstance(op, choreo.Section)]:
        offsets = [_shared_offset(param) for param in section.params]
        if not any(offsets):
            continue
        for param, offset in zip(section.params, offsets, strict=True):
            for read in list(param.users) if offset else ():
                assert isinstance(read, choreo.ReadTiles)
                ctx.rewriter.update(read, pattern=attrs.evolve(read.pattern, base=read.pattern.base - offset))
        for call in list(section.users):
            assert isinstance(call, choreo.Call)
            bases = call.bases or [0] * len(offsets)
            ctx.rewriter.update(call, bases=[base + more for base, more in zip(bases, offsets, strict=True)])


def _shared_offset(param: choreo.Param) -> int:
    """A multiple of the alignment, so that no burst moves against a 4 KB boundary."""
    reads = [user for user in param.users if isinstance(user, choreo.ReadTiles) and user.tensor is param]
    if not reads or len(reads) < param.user_count:
        return 0
    return max(min(extremes(read.pattern.base)[0] for read in reads), 0) // ALIGNMENT * ALIGNMENT
