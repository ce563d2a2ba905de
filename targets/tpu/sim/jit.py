"""Compiling with numba, and what compiled code needs beyond it: raw memory, errors and Ctrl-C."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import Linkage
from numba.core import cgutils, compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.types.containers import StarArgTuple
from numba.core.types.misc import StringLiteral
from numba.extending import intrinsic, models, register_model

F = TypeVar("F", bound=Callable[..., Any])

_I64 = ir.IntType(64)


class RefusedError(Exception):
    """Compiled code has stopped, and has left the reason in the state's `problem`."""


class _Library(JITCodeLibrary):
    """A kernel's code, which takes in every part that it reaches and optimises them once, together."""

    def add_linking_library(self, library: Any) -> None:
        for needed in (library, *(library.needs if isinstance(library, _Part) else ())):
            super().add_linking_library(needed)

    def _optimize_final_module(self) -> None:
        # LLVM inlines a function into its only caller if it knows that there can be no other.
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _Part(JITCodeLibrary):
    """One function's code. numba would optimise and assemble it again for each level of its callers."""

    needs: tuple[Any, ...] = ()

    def add_linking_library(self, library: Any) -> None:
        reached = (*self.needs, library, *(library.needs if isinstance(library, _Part) else ()))
        self.needs = tuple(dict.fromkeys(reached))

    def finalize(self) -> None:
        self._finalized = True


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        state = self.state
        is_part = state.flags.no_cpython_wrapper
        state.library = (_Part if is_part else _Library)(state.targetctx.codegen(), state.func_id.func_name)
        state.library.enable_object_caching()
        return super().define_pipelines()


# Kernels allocate nothing, so they need no reference counts.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def entry_point(function: Callable[[int], None]) -> Any:
    return numba.njit(pipeline_class=_Compiler, **OPTIONS)(function)


def _widened(kind: Any) -> Any:
    if isinstance(kind, types.NestedArray):
        return types.Array(kind.dtype, kind.ndim, "C")
    return types.int64 if isinstance(kind, types.Integer | types.Boolean) else kind


def compiled(function: F) -> F:
    """A function that only compiled code calls. Integers and flags arrive as int64, so it compiles once."""

    @functools.cache
    def specialise(arg_types: tuple[Any, ...]) -> Any:
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), {"nopython": True, **OPTIONS})
        flags.no_compile = flags.no_cpython_wrapper = True
        contexts = cpu_target.typing_context, cpu_target.target_context
        return compiler.compile_extra(
            *contexts, function, arg_types, None, flags, {}, pipeline_class=_Compiler
        )

    def resolve(typing: Any, *args: Any) -> Any:
        result = specialise(tuple(map(_widened, args)))

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            context.add_linking_libs([result.library])
            values = zip(cgutils.unpack_tuple(builder, packed[0]), args, result.signature.args, strict=True)
            widened = [
                context.cast(builder, v, old, new) if new == types.int64 else v for v, old, new in values
            ]
            return context.call_internal(builder, result.fndesc, result.signature, widened)

        return result.signature.return_type(StarArgTuple.from_types(args)), generate

    return intrinsic(resolve)


class _Record(types.Record):
    """numba spells out a record's fields for each statement that it compiles, unless told otherwise."""

    def __repr__(self) -> str:
        return "record"


register_model(_Record)(models.RecordModel)


def _numba_type(dtype: np.dtype) -> Any:
    if dtype.subdtype:
        return types.NestedArray(_numba_type(dtype.subdtype[0]), dtype.shape)
    if dtype.fields is None:
        return numba.from_dtype(dtype)
    fields: list[Any] = [
        (name, {"type": _numba_type(kind), "offset": at}) for name, (kind, at, *_) in dtype.fields.items()
    ]
    return _Record(fields, dtype.itemsize, True)


def viewer(dtype: Any) -> Any:
    """Compiled code's way from an address to the unbounded array of `dtype` that starts there."""
    array_type = types.Array(_numba_type(np.dtype(dtype)), 1, "C")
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
        if not isinstance(message, StringLiteral):
            return None
        return types.none(state, message, StarArgTuple.from_types(values)), generate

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
