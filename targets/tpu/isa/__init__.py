"""KohakuTPU's instruction encodings, shared by the code generator and the simulator.

| module    | encodes                                                  |
|-----------|----------------------------------------------------------|
| `cluster` | the 256-bit flits of a matmul cluster: FILL, GEMM, DRAIN |
| `core`    | the 256-bit flits of a vector core: IMEM, DESC, RUN      |
| `vector`  | the 32-bit words of a vector program                     |
| `mover`   | the mover's register writes                              |
| `agent`   | polls of the units' counts and of the last kick          |

A format is called to encode, as in `cluster.FILL(addr=4096, n=8)`, and fields left out are zero.
Each module but `agent` has a `decode` and a `disassemble`.
"""

from kohaku_ir.targets.tpu.isa import agent, cluster, core, mover, vector
from kohaku_ir.targets.tpu.isa.fields import EncodingError, Field, Format, Instruction, node_byte

__all__ = [
    "EncodingError",
    "Field",
    "Format",
    "Instruction",
    "agent",
    "cluster",
    "core",
    "mover",
    "node_byte",
    "vector",
]
