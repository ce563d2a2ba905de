"""Native worker threads that share out a kernel's tasks. They never touch the interpreter or its lock.

Each worker has a mailbox with a state. A caller posts its work, takes tasks itself, and at the end
withdraws the post of any worker that has not begun: a late worker costs nothing. Threads and locks are
CPython's portable C ones, which need no thread state.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from kohaku_ir.targets.cpu.costs import MAX_THREADS
from kohaku_ir.targets.cpu.emitter import I32, I64, POINTER, Code, Index, Int, Pointer, raw
from kohaku_ir.targets.cpu.host import MachineCode, compiling, this_host

IDLE, ASLEEP, POSTED, RUNNING, AWAITED = range(5)
STATE, WORK, SCRATCH, WAKE_LOCK, DONE_LOCK = range(5)
MAILBOX_WORDS = 32
"""Enough to keep two mailboxes off one cache line."""
TASK, BUFFERS, STOP, NEXT = range(4)
SPINS = 8000
"""Polls before sleeping: longer than the interpreter takes to get from one op to the next."""


_WORD = ctypes.c_int64


def _c_function(name: str, *arguments: type) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_ssize_t, *arguments)((name, ctypes.pythonapi))


_allocate_lock = _c_function("PyThread_allocate_lock")
_acquire_lock = _c_function("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)
_release_lock = _c_function("PyThread_release_lock", ctypes.c_void_p)
_start_thread = _c_function("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)


class _Protocol(Code):
    """The steps of the two sides. Addresses travel as integers."""

    def words(self, address: Int) -> Pointer:
        return Pointer(self.builder, self.builder.inttoptr(address.value, POINTER), I64)

    def call(self, address: Index, *args: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
        self.builder.call(self.builder.inttoptr(raw(address), kind.as_pointer()), args)

    def acquire(self, lock: Int) -> None:
        self.call(ctypes.cast(_acquire_lock, ctypes.c_void_p).value or 0, self.words(lock).value, I32(1))

    def release(self, lock: Int) -> None:
        self.call(ctypes.cast(_release_lock, ctypes.c_void_p).value or 0, self.words(lock).value)

    def exchange(self, box: Pointer, state: int) -> Int:
        return Int(self.builder, self.builder.atomic_rmw("xchg", box.value, I64(state), "seq_cst"))

    def change(self, box: Pointer, old: int, new: int) -> ir.Value:
        return self.builder.extract_value(self.builder.cmpxchg(box.value, I64(old), I64(new), "seq_cst"), 1)

    def spin_while(self, box: Pointer, state: int) -> None:
        builder, changed = self.builder, self.builder.append_basic_block()
        for _ in self.range(0, SPINS):
            now = Int(builder, builder.load_atomic(box.value, "acquire", 8, typ=I64))
            with builder.if_then(builder.not_(now.equals(state))):
                builder.branch(changed)
            if self.host.triple.startswith("x86"):
                self.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        builder.branch(changed)
        builder.position_at_end(changed)

    def forever(self) -> Iterator[None]:
        top = self.builder.append_basic_block()
        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield
        self.builder.branch(top)

    def take_tasks(self, work: Pointer, scratch: Int) -> None:
        builder, done = self.builder, self.builder.append_basic_block()
        task, buffers, stop = work[TASK], self.words(work[BUFFERS]), work[STOP]
        for _ in self.forever():
            index = Int(builder, builder.atomic_rmw("add", (work + NEXT).value, I64(1), "monotonic"))
            with builder.if_then(index >= stop):
                builder.branch(done)
            self.call(task, buffers.value, index.value, self.words(scratch).value)
        builder.position_at_end(done)


def _emit_worker(code: _Protocol) -> None:
    builder = code.builder
    box = Pointer(builder, code.function.args[0], I64)
    for _ in code.forever():
        code.spin_while(box, IDLE)
        with builder.if_then(code.change(box, IDLE, ASLEEP)):
            code.acquire(box[WAKE_LOCK])
        with builder.if_then(code.change(box, POSTED, RUNNING)):
            code.take_tasks(code.words(box[WORK]), box[SCRATCH])
            with builder.if_then(code.exchange(box, IDLE).equals(AWAITED)):
                code.release(box[DONE_LOCK])


def _emit_caller(code: _Protocol) -> None:
    builder = code.builder
    call = Pointer(builder, code.function.args[0], I64)
    task, start, stop, scratch, scratch_bytes, mailboxes, workers = call.record(0, 7)
    work = Pointer(builder, builder.bitcast(builder.alloca(I64, 4), POINTER), I64)
    buffers = builder.ptrtoint((call + 7).value, I64)
    for field, value in ((TASK, task.value), (BUFFERS, buffers), (STOP, stop.value), (NEXT, start.value)):
        code.store(work + field, value)
    for worker in code.range(0, workers):
        box = code.words(mailboxes) + worker * MAILBOX_WORDS
        code.store(box + WORK, builder.ptrtoint(work.value, I64))
        code.store(box + SCRATCH, (scratch + (worker + 1) * scratch_bytes).value)
        with builder.if_then(code.exchange(box, POSTED).equals(ASLEEP)):
            code.release(box[WAKE_LOCK])
    code.take_tasks(work, scratch)
    for worker in code.range(0, workers):
        box = code.words(mailboxes) + worker * MAILBOX_WORDS
        with builder.if_then(builder.not_(code.change(box, POSTED, IDLE))):
            code.spin_while(box, RUNNING)
            with builder.if_then(code.change(box, RUNNING, AWAITED)):
                code.acquire(box[DONE_LOCK])
    builder.ret_void()


def _keep_forever(thing: object) -> None:
    """Workers outlive the interpreter's shutdown, and so must their code and their mailboxes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Pool:
    def __init__(self) -> None:
        worker = _Protocol(this_host(), "worker", [POINTER])
        _emit_worker(worker)
        _emit_caller(_Protocol(this_host(), "caller", [POINTER], worker.module))
        code = MachineCode(worker.module, this_host())
        code.engine.detach()
        self._worker = code.addresses["worker"]
        self._caller = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses["caller"])
        self._mailboxes = (_WORD * (MAX_THREADS * MAILBOX_WORDS))()
        _keep_forever((code, self._mailboxes))
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.workers = 0
        self._in_use = threading.Lock()

    def run(
        self, task: int, tasks: range, buffers: Sequence[int], scratch: int, scratch_bytes: int, threads: int
    ) -> None:
        """Run every task, with `scratch_bytes` for each thread. While another caller has the pool, alone."""
        head = (task, tasks.start, tasks.stop, scratch, scratch_bytes, ctypes.addressof(self._mailboxes))
        call = (_WORD * (7 + len(buffers)))(*head, 0, *buffers)
        if threads == 1 or self._in_use.locked():
            self._caller(call)
            return
        with self._in_use:
            call[6] = self._start_workers(threads - 1)
            self._caller(call)

    def _start_workers(self, wanted: int) -> int:
        while self.workers < wanted:
            box = (_WORD * MAILBOX_WORDS).from_buffer(self._mailboxes, 8 * MAILBOX_WORDS * self.workers)
            box[STATE] = IDLE
            for field in (WAKE_LOCK, DONE_LOCK):
                box[field] = _allocate_lock()
                _acquire_lock(box[field], 1)
            # Counted first: a mailbox without a worker is harmless, and one with two is not.
            self.workers += 1
            _start_thread(self._worker, ctypes.addressof(box))
        return wanted


_only_pool = functools.cache(Pool)


def shared_pool() -> Pool:
    with compiling:
        return _only_pool()
