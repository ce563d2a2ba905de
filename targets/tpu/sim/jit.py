"""Compiling with numba, and what compiled code needs beyond it: raw memory, errors and Ctrl-C."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_I64 = ir.IntType(64)


class RefusedError(Exception):
    """Compiled code has stopped, and has left the reason in the state's `problem`."""


def compiled(function: F) -> F:
    """A function that only compiled code calls. All its integers are 64 bits wide, so it compiles once."""
    dispatcher = numba.njit(no_cpython_wrapper=True, **OPTIONS)(function)
    specialise = dispatcher.get_call_template

    def widened(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        plain = (types.int64 if isinstance(arg, types.Integer) else types.unliteral(arg) for arg in args)
        return specialise(tuple(plain), keywords)

    dispatcher.get_call_template = widened
    return dispatcher


def viewer(dtype: Any) -> Any:
    """Compiled code's way from an address to the unbounded array of `dtype` that starts there."""
    array_type = types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C")
    size = np.dtype(dtype).itemsize

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[_I64(1 << 40)], strides=[_I64(size)], itemsize=_I64(size), meminfo=None
        )
        return array._getvalue()

    return intrinsic(lambda typing, address: (array_type(types.int64), generate))


def _field(builder: Any, record_type: Any, record: Any, name: str, index: int = 0) -> Any:
    return cgutils.get_record_member(builder, record, record_type.offset(name) + 8 * index, _I64)


def _stopper(only_if_strict: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state_type, message, value_types = signature.args
        strict = builder.load(_field(builder, state_type, args[0], "strict"))
        stops = builder.icmp_signed("!=", strict if only_if_strict else _I64(1), _I64(0))
        with builder.if_then(stops, likely=False):
            text = context.insert_const_string(builder.module, message.literal_value)
            values = [
                context.cast(builder, builder.extract_value(args[2], index), value_type, types.int64)
                for index, value_type in enumerate(value_types)
            ]
            for index, value in enumerate([builder.ptrtoint(text, _I64), *values]):
                builder.store(value, _field(builder, state_type, args[0], "problem", index))
            context.call_conv.return_user_exc(builder, RefusedError)
        return context.get_dummy_value()

    def stop(typing: Any, state: Any, message: Any, *values: Any) -> Any:
        if not isinstance(message, types.StringLiteral):
            return None
        return types.none(state, message, types.StarArgTuple.from_types(values)), generate

    return intrinsic(prefer_literal=True)(stop)


refuse = _stopper(only_if_strict=False)
"""`refuse(state, "text {0}", *integers)` ends the run. `{0:unit}` stands for the name of a unit."""
hazard = _stopper(only_if_strict=True)
"""The same, but only in strict mode."""


@intrinsic
def check_signals(typing: Any) -> Any:
    """Run Python's signal handlers, and pass on what they raise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(ir.IntType(32), [])
        check = cgutils.get_or_insert_function(builder.module, prototype, "PyErr_CheckSignals")
        with builder.if_then(cgutils.is_not_null(builder, builder.call(check, [])), likely=False):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), generate
