"""What an executable keeps from one run to the next."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.memory import State as HostState
from kohaku_ir.dialects.encodings import SCHEMES, Encoding, Part, decoded, encoded, state_name
from kohaku_ir.dialects.tensor.state import State as TensorState
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.layout import Layout, LayoutError, Shape, to_fp16
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.types import TensorType
from kohaku_ir.runtime.arrays import Arrays, as_array
from kohaku_ir.support.errors import KohakuError, UnknownKeyError, unknown


class Image(NamedTuple):
    """One part of a state, as it lies in the machine's memory."""

    raw: bytes
    layout: Layout
    shape: Shape

    def unpacked(self) -> np.ndarray:
        return self.layout.unpack(self.raw, self.shape)


Parts = dict[Part, Image | np.ndarray]
Value = np.ndarray | Parts
"""What a user gave or the host computed, or else the FP16 parts that a run left."""


class _Declaration(NamedTuple):
    first: Data
    encoding: Encoding
    on_machine: bool


class States(Mapping[str, np.ndarray]):
    """An executable's states by name. Reading gives a copy, and `states[name] = array` sets one."""

    def __init__(self, module: BaseModule) -> None:
        self._declared: dict[str, _Declaration] = {}
        self._aliases: dict[str, str] = {}
        names: dict[choreo.Tensor | TensorState | HostState, str] = dict(machine_states(module).items())
        for op in module.body:
            if isinstance(op, TensorState | HostState):
                names[op] = state_name(op.key, op.part)
        for op, name in names.items():
            assert op.data is not None
            self._declared[name] = _Declaration(op.data, op.encoding, isinstance(op, choreo.Tensor))
            self._aliases |= dict.fromkeys(op.aliases, name)
        self._changed: dict[str, Value] = {}
        self._lock = threading.RLock()

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self._whole(self._known(name)))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self._declared or name in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __repr__(self) -> str:
        shapes = (f"{name!r}: {each.first.array.shape}" for name, each in self._declared.items())
        return f"<States {', '.join(shapes)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields, _lock=threading.RLock())

    def update(self, arrays: Mapping[str, Any]) -> None:
        """Set several states. If one array is refused, none is set."""
        known = {self._known(name): value for name, value in arrays.items()}
        checked = {name: self._checked(name, value) for name, value in known.items()}
        with self._lock:
            self._commit(checked)

    def _reset(self) -> None:
        with self._lock:
            self._changed = {}

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        with self._lock:
            before = self._changed
            try:
                yield
            except BaseException:
                self._changed = before
                raise

    def _commit(self, values: Mapping[str, Value]) -> None:
        # One assignment, so that an interrupt finds all states changed or none.
        self._changed = {**self._changed, **values}

    def _known(self, name: str) -> str:
        if name not in self:
            raise UnknownKeyError(str(unknown("state", name, self._declared)))
        return self._aliases.get(name, name)

    def _checked(self, name: str, value: Any) -> np.ndarray:
        first, encoding, on_machine = self._declared[name]
        expected = TensorType(first.array.shape, first.array.dtype.name)
        array = np.array(as_array(f"state {name!r}", value, expected))
        if on_machine:
            _halves(name, array, encoding, "high")
        return array

    def _whole(self, name: str) -> np.ndarray:
        first, encoding, _ = self._declared[name]
        value = self._changed.get(name, first.array)
        if isinstance(value, np.ndarray):
            return value
        return decoded([_as_array(value[part]) for part in SCHEMES[encoding].parts], encoding)

    def _part(self, name: str, part: Part) -> np.ndarray:
        value = self._changed.get(name)
        if isinstance(value, dict) and part in value:
            return _as_array(value[part])
        return encoded(self._whole(name), self._declared[name].encoding, part)

    def _bytes(self, name: str, part: Part, layout: Layout) -> bytes:
        value = self._changed.get(name)
        if isinstance(value, dict):
            held = value[part]
            if isinstance(held, Image) and held.layout == layout:
                return held.raw
            return layout.pack(_as_array(held))
        array = self._whole(name)
        if not array.any():
            return bytes(layout.nbytes(array.shape))
        return layout.pack(_halves(name, array, self._declared[name].encoding, part))

    def _saved(self) -> dict[str, Arrays]:
        """By name and part, the bits of each state that has changed."""
        return {
            name: {"whole": value}
            if isinstance(value, np.ndarray)
            else {part: _as_array(held) for part, held in value.items()}
            for name, value in self._changed.items()
        }

    def _restore(self, saved: Mapping[str, Arrays]) -> None:
        for name, arrays in saved.items():
            first, encoding, _ = self._declared[self._known(name)]
            if "whole" in arrays:
                self[name] = arrays["whole"]
            elif any(array.shape != first.array.shape for array in arrays.values()):
                raise KohakuError(f"the state {name!r} has another shape than the module gives it")
            else:
                self._commit({name: {part: arrays[part] for part in SCHEMES[encoding].parts}})


def machine_states(module: BaseModule) -> dict[choreo.Tensor, str]:
    """The tensors that hold states, each with its state's name."""
    names: dict[choreo.Tensor, str] = {}
    for op in module.body:
        if isinstance(op, choreo.Tensor) and op.role == "state":
            fallback = op.origin if op.origin not in ("", *names.values()) else f"state{len(names)}"
            names[op] = fallback if op.key is None else op.key
    return names


def host_states(module: BaseModule, states: States) -> Arrays:
    """By key, what the ops that take a state like an input are given."""
    return {
        op.key: states._part(state_name(op.key, op.part), op.part)
        for op in module.body
        if isinstance(op, TensorState | HostState)
    }


def _as_array(held: Image | np.ndarray) -> np.ndarray:
    return held.unpacked() if isinstance(held, Image) else held


def _halves(name: str, array: np.ndarray, encoding: Encoding, part: Part) -> np.ndarray:
    if not np.isfinite(array).all():
        culprit = array[~np.isfinite(array)].flat[0]
        raise KohakuError(f"state {name!r} holds {culprit}, which the machine would take for a number")
    try:
        return to_fp16(encoded(array, encoding, part))
    except LayoutError:
        peak = np.abs(array).max()
        raise KohakuError(f"state {name!r} holds {peak:g}, which is too large for the machine") from None
