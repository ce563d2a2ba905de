"""The flow of values through a module, across the walls of fusions and groups."""

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module

CONDUITS = (Region, plan.Argument, plan.Result, plan.Stream)
"""Ops that only hand on a value."""


def dataflow(module: Module) -> dict[Op, list[Op]]:
    """Every value after its sources, with those. A conduit has one: the value that it hands on."""
    sources: dict[Op, list[Op]] = {}
    given: dict[Op, Op] = {}
    for op in module.walk():
        if isinstance(op, Region):
            given.update(zip(op.arguments, op.inputs, strict=True))
        elif isinstance(op, plan.Argument):
            sources[op] = [given[op]]
        elif isinstance(op, plan.Result):
            sources[op] = [op.of.yielded[op.index]]
        elif not isinstance(op, plan.Yield):
            sources[op] = op.operands
        elif op.parent is not None and op.parent.type is not None:
            sources[op.parent] = op.operands
    return sources
