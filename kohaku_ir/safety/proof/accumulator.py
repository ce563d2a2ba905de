"""The life of a site's accumulator: acquire, compute once or more, pack, release."""

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.safety.proof.engines import EngineState, Event
from kohaku_ir.safety.proof.faults import count_of, fault


class Accumulator:
    def __init__(self) -> None:
        self.acquired: choreo.AcquireAcc | None = None
        self.computed = 0

    def acquire(self, thread: EngineState, step: choreo.AcquireAcc) -> None:
        if self.acquired is not None:
            here = Event(thread, step), ""
            raise fault("accumulator", "the accumulator is held already", here, hint="release it first")
        self.acquired, self.computed = step, 0

    def release(self, thread: EngineState, step: Step) -> None:
        self._held(thread, step)
        self.acquired, self.computed = None, 0

    def compute(self, thread: EngineState, step: Step, tiles: int) -> None:
        if tiles > self.computed:
            held = self._held(thread, step)
            if tiles > held:
                message = f"the body needs {tiles} tiles of the accumulator, but {held} are acquired"
                raise fault("accumulator-overflow", message, (Event(thread, step), ""))
            self.computed = tiles

    def pack(self, thread: EngineState, step: choreo.PackAcc) -> None:
        if step.tiles > self.computed:
            self._held(thread, step)
            message = f"{count_of(step.tiles, 'tile')} are packed, but {self.computed} have been computed"
            raise fault("accumulator", message, (Event(thread, step), ""))

    def _held(self, thread: EngineState, step: Step) -> int:
        if self.acquired is None:
            here = Event(thread, step), ""
            raise fault("accumulator", "the accumulator is not held", here, hint="acquire it first")
        return self.acquired.tiles
