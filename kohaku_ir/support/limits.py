"""Bounds on what is read or built, so that an absurd input is refused at once."""

import attrs

from kohaku_ir.support.errors import KohakuError


@attrs.define
class Limits:
    """Raise one by assigning to it, as in `kir.limits.ops = 10**7`."""

    ops: int = 2_000_000
    """Ops in one text."""
    nesting: int = 64
    """Bodies within bodies, and values within values."""
    tensor_elements: int = 1 << 40
    """Elements of one tensor."""
    file_bytes: int = 1 << 33
    """Bytes of one file, after decompression."""
    buffer_tiles: int = 1 << 20
    """Tiles of one buffer, and points of one kernel."""
    section_steps: int = 50_000_000
    """Ops that one call of a section runs, every round of its loops counted."""
    proof_steps: int = 4_000_000
    """Ops that the verifier follows one by one in a section, beside the periods that it skips."""
    proof_ranges: int = 1 << 24
    """Separate ranges of words that the verifier lists for one tensor."""
    trip_combinations: int = 4096
    """Combinations of run-time loop counts that are proved for one section."""
    repeat_iterations: int = 1 << 20
    """Iterations of one `choreo.repeat`, with those of the repeats around it."""
    render_seconds: int = 30
    """The time that Graphviz gets for one picture."""

    def require(self, name: str, amount: int, what: str) -> None:
        """Refuse `what` if `amount` is beyond the limit of that name."""
        if amount > getattr(self, name):
            raise KohakuError(
                f"{what} is beyond the limit {name}={getattr(self, name)}; "
                f"raise kir.limits.{name}, or pass --limit {name}=N"
            )


limits = Limits()
