"""A program with its memory image and results, as the two files that reproduce a run anywhere.

`NAME.json` holds the rounds and the addresses, and `NAME.npz` the bytes. This is the format of the
cases recorded on KohakuTPU's RTL; `docs/simulator.md` describes it.
"""

from kohaku_ir.targets.tpu.cases.files import load_case, save_case
from kohaku_ir.targets.tpu.cases.listing import disassemble
from kohaku_ir.targets.tpu.cases.replaying import Mismatch, Replay, replay

__all__ = ["Mismatch", "Replay", "disassemble", "load_case", "replay", "save_case"]
