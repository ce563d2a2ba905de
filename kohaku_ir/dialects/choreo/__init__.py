"""Choreography: sequential programs on the engines of a mesh, joined by buffers and semaphores.

The ops follow the spatial IR of logicaffeine, widened for KohakuTPU.
"""

from kohaku_ir.dialects.choreo.access import Bound, Lookup, Pattern, Trip, View
from kohaku_ir.dialects.choreo.bodies import Access, Gemm, Kernel
from kohaku_ir.dialects.choreo.control import Loop
from kohaku_ir.dialects.choreo.memory import Input, Output, Tensor
from kohaku_ir.dialects.choreo.repeats import Carry, Repeat, Table
from kohaku_ir.dialects.choreo.resources import (
    HOST,
    MOVER,
    Fifo,
    Group,
    Param,
    Semaphore,
    cluster_site,
    core_site,
)
from kohaku_ir.dialects.choreo.sections import Call, Engine, Section
from kohaku_ir.dialects.choreo.steps import (
    AcquireAcc,
    Barrier,
    Compute,
    Flush,
    McastSend,
    McastSetValid,
    PackAcc,
    Pop,
    Push,
    ReadBarrier,
    ReadTiles,
    ReleaseAcc,
    Reserve,
    SemInc,
    SemSet,
    SemWait,
    Wait,
    WriteBarrier,
    WriteTiles,
)

__all__ = [
    "HOST",
    "MOVER",
    "Access",
    "AcquireAcc",
    "Barrier",
    "Bound",
    "Call",
    "Carry",
    "Compute",
    "Engine",
    "Fifo",
    "Flush",
    "Gemm",
    "Group",
    "Input",
    "Kernel",
    "Lookup",
    "Loop",
    "McastSend",
    "McastSetValid",
    "Output",
    "PackAcc",
    "Param",
    "Pattern",
    "Pop",
    "Push",
    "ReadBarrier",
    "ReadTiles",
    "ReleaseAcc",
    "Repeat",
    "Reserve",
    "Section",
    "SemInc",
    "SemSet",
    "SemWait",
    "Semaphore",
    "Table",
    "Tensor",
    "Trip",
    "View",
    "Wait",
    "WriteBarrier",
    "WriteTiles",
    "cluster_site",
    "core_site",
]
