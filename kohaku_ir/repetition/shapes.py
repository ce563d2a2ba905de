"""Groups the runs of sections by their dataflow."""

import functools

from kohaku_ir.dialects.choreo.canonical import shape_of
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.module import Module


def section_shapes(module: Module) -> list[int]:
    """A 64-bit digest for each run of a section, in order and with repeats counted.

    It keeps ops, counts, buffer sizes and access patterns. It forgets names, tensors and placement.
    """
    check_form(module)
    shape = functools.cache(shape_of)
    return [shape(invocation.section) for invocation in invocations(module)]


def section_repeat_groups(module: Module) -> list[tuple[int, list[int]]]:
    """Each shape with its positions in `section_shapes`, in the order of the first."""
    groups: dict[int, list[int]] = {}
    for position, shape in enumerate(section_shapes(module)):
        groups.setdefault(shape, []).append(position)
    return list(groups.items())
