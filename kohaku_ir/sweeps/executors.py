"""The executors that a sweep's points run on."""

import contextlib
import queue
import signal
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.sweeps.workers import Figures, Task, estimate

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from distributed import Client

Finished = Generator[tuple[int, Figures], None, None]

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def finished_tasks(
    tasks: Mapping[int, Task], executor: "Executor | Client | str | None", workers: int | None
) -> Iterator[Finished]:
    """Each task's key and figures as it ends. Leaving the block cancels the rest."""
    if executor is None:
        finished = _locally(tasks, workers)
    elif isinstance(executor, str):
        finished = _on_dask(tasks, executor)
    elif hasattr(executor, "get_executor"):
        finished = _on_client(tasks, executor)
    elif hasattr(executor, "submit"):
        finished = _on(tasks, executor)
    else:
        raise KohakuError(f"executor is an Executor, a Dask client or its address, not {executor!r:.80}")
    with contextlib.closing(finished):
        yield finished


def _on(tasks: Mapping[int, Task], executor: "Executor", *, cancel: bool = True) -> Finished:
    from concurrent.futures import BrokenExecutor

    futures = {}
    # `as_completed` never hears of the futures that an executor cancels as it shuts down.
    ended: queue.SimpleQueue[Future[Figures]] = queue.SimpleQueue()
    try:
        for key, task in tasks.items():
            try:
                future = executor.submit(estimate, task)
            except Exception as error:
                yield key, _failure(_LOST if isinstance(error, BrokenExecutor) else _REFUSED, error)
            else:
                futures[future] = key
                future.add_done_callback(ended.put)
        for _ in futures:
            future = ended.get()
            try:
                figures = {"error": _CANCELLED} if future.cancelled() else future.result()
            except Exception as error:
                figures = _failure(_LOST, error)
            yield futures[future], figures
    finally:
        for future in futures if cancel else ():
            future.cancel()


_CANCELLED = "its executor cancelled it, or was shut down"
_REFUSED = "its executor did not take it"
_LOST = "its worker was lost, perhaps for want of memory"


def _failure(cause: str, error: Exception) -> Figures:
    return {"error": f"{cause} ({type(error).__name__}: {' '.join(str(error).split()):.200})"}


def _locally(tasks: Mapping[int, Task], workers: int | None) -> Finished:
    """A process that dies takes its pool along, so the tasks lost with it run again one at a time."""
    import loky

    lost = []
    with contextlib.closing(_in_processes(tasks, workers or loky.cpu_count())) as finished:
        for key, figures in finished:
            if figures.get("error", "").startswith(_LOST):
                lost.append(key)
            else:
                yield key, figures
    for key in sorted(lost):
        yield from _in_processes({key: tasks[key]}, 1)


def _in_processes(tasks: Mapping[int, Task], workers: int) -> Finished:
    # Unlike the standard pool, loky's needs no `__main__` guard in the user's script and can kill workers.
    from concurrent.futures import ThreadPoolExecutor

    import loky

    if not tasks:
        return
    ignore_ctrl_c = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    pool = loky.ProcessPoolExecutor(min(workers, len(tasks)), **ignore_ctrl_c)
    try:
        # In a thread, which Ctrl-C cannot stop with a worker half started.
        with ThreadPoolExecutor(1) as starter:
            starter.submit(_start_workers, pool).result()
        with warnings.catch_warnings():
            # The compiler's caches grow with each machine. loky then renews the worker, and loses nothing.
            warnings.filterwarnings("ignore", "A worker (was restarted|stopped) while", UserWarning)
            yield from _on(tasks, pool, cancel=False)
    finally:
        pool.shutdown(kill_workers=True)


def _start_workers(pool: "Executor") -> None:
    """They inherit this thread's signal mask, which keeps Ctrl-C from them until they can ignore it."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # its start would lift the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    pool.submit(int)


def _on_dask(tasks: Mapping[int, Task], address: str) -> Finished:
    if not tasks:
        return
    try:
        import distributed
    except ImportError:
        raise KohakuError("a Dask cluster needs Dask; run `pip install 'kohaku_ir[dask]'`") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KohakuError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    with client:
        yield from _on_client(tasks, client)


def _on_client(tasks: Mapping[int, Task], client: "Client") -> Finished:
    yield from _on(tasks, client.get_executor(pure=False))
