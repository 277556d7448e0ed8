"""Where a sweep's points run: in this process, on this machine's cores, or on a Dask cluster.

Each place is a `concurrent.futures.Executor`, which is sent the model once and then many small tasks.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager

from ipucompiler.errors import Error
from ipucompiler.importer.model_files import Model
from ipusim.studies.measures import Row, failure, results
from ipusim.studies.settings import Setup

Source = str | Model
"""A built-in model travels by name, and any other with its contents."""
Task = dict[str, Setup]
"""Points that one worker runs in a row, by key."""
Place = Callable[[], AbstractContextManager[tuple[Executor, object]]]
"""Opens an executor, and gives what stands for the model in its tasks."""

_CONNECT_SECONDS = 10

_worker_model: Source


def evaluate(model: Source | None, task: Task) -> dict[str, Row]:
    rows = {}
    for key, setup in task.items():
        try:
            rows[key] = results(setup.compile(model or _worker_model).profile())
        except Error as error:
            rows[key] = failure(str(error))
        except Exception as error:  # Even a fault of ours must cost one row, and not the whole sweep.
            rows[key] = failure(f"{type(error).__name__}: {error}")
    return rows


def run_here(model: Source, tasks: Sequence[Task]) -> Iterator[dict[str, Row]]:
    for task in tasks:
        for key, setup in task.items():
            yield evaluate(model, {key: setup})


def run_on(place: Place, tasks: Sequence[Task]) -> Iterator[dict[str, Row]]:
    """Results as they come. Tasks that are lost with a worker run again."""
    while tasks:
        lost: list[Task] = []
        yield from _attempt(place, tasks, lost)
        # The oldest lost task may be what kills workers, by running out of memory: find out which point does.
        for key, setup in lost[0].items() if lost else ():
            fatal: list[Task] = []
            yield from _attempt(place, [{key: setup}], fatal)
            if fatal:
                yield {key: failure("the worker died on this point, perhaps for lack of memory.")}
        tasks = lost[1:]


def _attempt(place: Place, tasks: Sequence[Task], lost: list[Task]) -> Iterator[dict[str, Row]]:
    with place() as (executor, model):
        futures = []
        try:
            for task in tasks:
                futures.append(executor.submit(evaluate, model, task))  # type: ignore[arg-type]
        except RuntimeError:  # The pool broke while it was being filled.
            lost += tasks[len(futures) :]
        done = set()
        for future in as_completed(futures):
            if not future.cancelled() and future.exception() is None:
                done.add(future)
                yield future.result()
        lost[:0] = [task for future, task in zip(futures, tasks, strict=False) if future not in done]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def processes(model: Source, count: int) -> Iterator[tuple[Executor, object]]:
    # A forked worker starts with the libraries and the model loaded, and does not run the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(count, context, _start_worker, (model,))
    try:
        yield pool, None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(model: Source) -> None:
    global _worker_model
    _worker_model = model
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def cluster(model: Source, address: str) -> Iterator[tuple[Executor, object]]:
    try:
        import distributed
    except ImportError:
        raise Error("a sweep on a cluster needs Dask. Install ipusim with its `cluster` extra.") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as cause:
        raise Error(f"no Dask scheduler answers at {address!r} ({cause}). Start one with `dask scheduler`.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise Error(f"the scheduler has no workers. Start some with `dask worker {address}`.") from None
        # As the result of a task, unlike scattered data, the model is made again if its holders die.
        sent = client.submit(_unchanged, model, pure=False)
        if problem := sent.exception():
            raise Error(f"the cluster cannot take the model ({problem!r}). Install the same ipusim on every machine.")
        yield client.get_executor(pure=False), sent


def _unchanged(model: Source) -> Source:
    return model
