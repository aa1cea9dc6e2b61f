"""The queue for code that has no trio loop.

A client is a queue that is not running, on a trio loop in a thread of its own. Each call becomes a task
there while its caller blocks, so calls from many threads share exchanges just as calls from many tasks do.

Threads and a store's locks do not survive a fork. An idle client therefore hangs up before one, and each
process dials again at its next call. A child that inherits a store still open refuses to touch it.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar, Unpack, overload

import attrs
import outcome
import trio

from ._contract.processor import MISSING, AddOptions, JobSpec, NoPayload, Processor
from ._contract.router import Routes, as_router
from ._contract.serde import JSON, Serde
from ._engine.intake import items_of
from ._engine.job import Job
from ._engine.terms import parents_in
from ._engine.tracker import JobRef
from ._model import options as check
from ._model.errors import QueueClosedError
from ._model.options import Duration
from ._model.record import JobRecord
from ._model.states import FINAL_STATES, Counts, JobState
from ._queue.opening import MAX_PAYLOAD_BYTES, open_queue
from ._queue.queue import Queue, Target
from ._services.overview import QueueOverview
from .stores import Store
from .stores._url import as_store

if TYPE_CHECKING:
    from ._services.telemetry import MetricsConfig, TelemetryConfig

P = TypeVar("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Action: TypeAlias = Callable[[Queue], Awaitable[R]]
Opener: TypeAlias = Callable[[], AbstractAsyncContextManager[Queue]]
AnyJob: TypeAlias = "ClientJob[Any] | JobRef"

_CLOSED = "the client is closed; use it inside its `with` block, or call connect() again"
_FORKED = (
    "this process was forked while the client's store was in use, or that store is in memory; call connect() "
    "with a durable store's URL after the fork, or start processes with the 'spawn' method"
)
# Longer than a queue takes to give up on a store that does not answer.
_CLOSING_SECONDS = 12.0
_LAST_LOOK_SECONDS = 1.0


class _Loop:
    """One open queue, and the thread that runs it."""

    def __init__(self, opener: Opener) -> None:
        self._pid = os.getpid()
        self._stopping = trio.Event()
        self._abandoned = False
        opened: SimpleQueue[outcome.Outcome[Queue]] = SimpleQueue()
        # A daemon, so that a client that is never closed does not keep the process from exiting.
        self.thread = threading.Thread(
            target=trio.run, args=(self._main, opener, opened), name="backline client", daemon=True
        )
        try:
            self.thread.start()
            self._queue = opened.get().unwrap()
        except BaseException:
            self._abandoned = True
            if hasattr(self, "_token"):
                self.stop()
            raise

    async def _main(self, opener: Opener, opened: SimpleQueue[outcome.Outcome[Queue]]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        queue = None
        try:
            async with opener() as queue:
                opened.put(outcome.Value(queue))
                if not self._abandoned:
                    await self._stopping.wait()
        except BaseException as error:
            if queue is not None:
                raise
            opened.put(outcome.Error(error))

    def run(self, action: Action[R]) -> R:
        # trio.from_thread.run would refuse a caller that runs trio, and cannot cancel on Ctrl-C.
        answers: SimpleQueue[outcome.Outcome[R]] = SimpleQueue()
        scope, context = trio.CancelScope(), copy_context()

        async def perform() -> None:
            with scope:
                answer = await outcome.acapture(action, self._queue)
                if isinstance(answer, outcome.Error) and isinstance(answer.error, trio.Cancelled):
                    answer = outcome.Error(QueueClosedError(_CLOSED))
                answers.put(answer)

        def start() -> None:
            try:
                trio.lowlevel.spawn_system_task(perform, context=context)
            except RuntimeError:
                answers.put(outcome.Error(QueueClosedError(_CLOSED)))

        try:
            self._token.run_sync_soon(start)
            answer = answers.get()
        except trio.RunFinishedError:
            raise QueueClosedError(_CLOSED) from None
        except BaseException:
            self._tell(scope.cancel)
            raise
        return answer.unwrap()

    def stop(self) -> None:
        self._tell(self._stopping.set)

    def _tell(self, function: Callable[[], object]) -> None:
        if self._pid == os.getpid():
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)


class _Line:
    """A client's way to its store: a loop that is started when a call needs one."""

    def __init__(self, store: Store, opener: Opener) -> None:
        self.store = store
        self._opener = opener
        self._lock = threading.RLock()
        self._loop: _Loop | None = None
        self._calls: set[object] = set()
        self._refusal: str | None = None
        self._dial()
        _lines.add(self)
        _hang_up_before_forks(type(store))

    def _dial(self) -> _Loop:
        with self._lock:
            if self._refusal is not None:
                raise QueueClosedError(self._refusal)
            if self._loop is None or not self._loop.thread.is_alive():
                self._loop = _Loop(self._opener)
                self._if_forgotten = weakref.finalize(self, self._loop.stop)
                self._if_forgotten.atexit = False
            return self._loop

    def run(self, action: Action[R]) -> R:
        try:
            self._calls.add(action)
            loop = self._dial()
            if loop.thread is threading.current_thread():
                raise RuntimeError("a client cannot be called from its own serde, validators or log handlers")
            return loop.run(action)
        finally:
            self._calls.discard(action)

    def _hang_up(self) -> None:
        if (loop := self._loop) is not None:
            self._if_forgotten.detach()
            loop.stop()
            loop.thread.join(_CLOSING_SECONDS)
            self._loop = None

    def hang_up_if_idle(self) -> None:
        if not self._calls and self.store.blocking:
            with self._lock:
                if not self._calls:
                    self._hang_up()

    def close(self) -> None:
        with self._lock:
            self._refusal = _CLOSED
            self._hang_up()

    def after_fork(self) -> None:
        if self._refusal is None and (self._loop or self._calls or self.store._members):
            self._refusal = _FORKED
        self._lock, self._loop, self._calls = threading.RLock(), None, set()


_lines: weakref.WeakSet[_Line] = weakref.WeakSet()


def _each_line(method: Callable[[_Line], None]) -> None:
    for line in list(_lines):
        method(line)


@cache
def _hang_up_before_forks(kind: type[Store]) -> None:
    """Later hooks run first, and this one must run before those of a store take the locks that it needs."""
    os.register_at_fork(before=partial(_each_line, _Line.hang_up_if_idle))


os.register_at_fork(after_in_child=partial(_each_line, _Line.after_fork))
atexit.register(_each_line, _Line.hang_up_if_idle)


class ClientJob(Generic[R_co]):
    """A client's handle on a job: `Job` with methods that block."""

    __slots__ = ("_job", "_line")

    def __init__(self, line: _Line, job: Job[R_co]) -> None:
        self._line = line
        self._job = job

    @property
    def job_id(self) -> str:
        return self._job.job_id

    @property
    def run_id(self) -> str:
        """The id of its first run."""
        return self._job.run_id

    @property
    def duplicate(self) -> bool:
        """Whether the add found this job in the store instead of making it."""
        return self._job.duplicate

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end. Raises `JobFailedError`, `JobCancelledError` or `TimeoutError`."""
        result: R_co = self._once_ended(Job.result, timeout)
        return result

    def wait(self, timeout: Duration | None = None) -> JobRecord:
        """Wait for the job to end, and return its last run whatever the outcome. Raises `TimeoutError`."""
        return self._once_ended(Job.wait, timeout)

    def record(self) -> JobRecord:
        """Its latest run."""
        return self._line.run(lambda queue: queue.job(self._job).record())

    def cancel(self) -> bool:
        """False if the job had already ended."""
        return self._line.run(lambda queue: queue.cancel(self._job))

    def _once_ended(self, read: Callable[[Job[Any]], Awaitable[R]], timeout: Duration | None) -> R:
        seconds = float("inf") if timeout is None else check.seconds("timeout", timeout, endless=True)

        async def wait(queue: Queue) -> R:
            job = queue.job(self._job)
            with trio.move_on_after(seconds):
                return await read(job)
            # A timeout shorter than one trip to the store must still see a job that has ended.
            with trio.move_on_after(_LAST_LOOK_SECONDS):
                if (await job.record()).state in FINAL_STATES:
                    return await read(job)
            raise TimeoutError(f"job {job.job_id!r} did not end within {seconds:g} s; it is not cancelled")

        return self._line.run(wait)

    def __eq__(self, other: object) -> bool:
        return bool(self._job == _plain(other))

    def __hash__(self) -> int:
        return hash(self._job)

    def __repr__(self) -> str:
        return repr(self._job).replace("Job", "ClientJob", 1)


def _plain(job: Any) -> Any:
    return job._job if isinstance(job, ClientJob) else job


def _plain_parents(options: Mapping[str, Any]) -> Any:
    if "after" not in options:
        return options
    return {**options, "after": list(map(_plain, parents_in({"after": _plain(options["after"])})))}


def _plain_spec(spec: Any) -> Any:
    return attrs.evolve(spec, options=_plain_parents(spec.options)) if isinstance(spec, JobSpec) else spec


class Client:
    """Made by `connect`. Each method does what the `Queue` method of its name does, from any thread."""

    def __init__(self, line: _Line) -> None:
        self._line = line
        self._run = line.run

    # Adding. Iterables are read on the caller's thread, to which a database cursor may be tied.

    @overload
    def add(
        self, processor: Processor[NoPayload, R], /, *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> ClientJob[R]: ...
    @overload
    def add(
        self, processor: Processor[P, R], /, data: P, *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> ClientJob[R]: ...
    @overload
    def add(
        self, processor: str, /, data: Any = ..., *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> ClientJob[Any]: ...
    def add(
        self, processor: Target, /, data: Any = MISSING, *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> ClientJob[Any]:
        """Store a job, and return once it is committed."""
        plain = _plain_parents(options)
        return ClientJob(self._line, self._run(lambda queue: queue.add(processor, data, wait=wait, **plain)))

    @overload
    def add_many(
        self,
        processor: Processor[P, R],
        /,
        items: Iterable[P],
        *,
        wait: bool = True,
        **options: Unpack[AddOptions],
    ) -> list[ClientJob[R]]: ...
    @overload
    def add_many(
        self, processor: str, /, items: Iterable[Any], *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> list[ClientJob[Any]]: ...
    def add_many(
        self, processor: Target, /, items: Iterable[Any], *, wait: bool = True, **options: Unpack[AddOptions]
    ) -> list[ClientJob[Any]]:
        """Store a job for each item, all or none."""
        listed, plain = list(items_of(items)), _plain_parents(options)
        return self._handles(lambda queue: queue.add_many(processor, listed, wait=wait, **plain))

    def add_all(self, jobs: Iterable[JobSpec[Any]], *, wait: bool = True) -> list[ClientJob[Any]]:
        """Store different jobs, each made by `processor.job(...)`, all or none."""
        specs = list(map(_plain_spec, items_of(jobs)))
        return self._handles(lambda queue: queue.add_all(specs, wait=wait))

    def _handles(self, action: Action[list[Job[Any]]]) -> list[ClientJob[Any]]:
        return list(map(partial(ClientJob, self._line), self._run(action)))

    # Looking up

    def job(self, job_id: AnyJob) -> ClientJob[Any]:
        """The handle for a job. An unknown one raises `JobNotFoundError` when the handle is used."""

        async def handle(queue: Queue) -> Job[Any]:
            return queue.job(_plain(job_id))

        return ClientJob(self._line, self._run(handle))

    def get_by_run_id(self, run_id: str) -> JobRecord | None:
        return self._run(lambda queue: queue.get_by_run_id(run_id))

    def get_latest_by_job_id(self, job_id: AnyJob) -> JobRecord | None:
        return self._run(lambda queue: queue.get_latest_by_job_id(_plain(job_id)))

    def get_all_by_job_id(self, job_id: AnyJob) -> list[JobRecord]:
        return self._run(lambda queue: queue.get_all_by_job_id(_plain(job_id)))

    def get_all_for_processor(self, name: Target) -> list[JobRecord]:
        return self._run(lambda queue: queue.get_all_for_processor(name))

    def find(
        self,
        *states: JobState | str,
        processor: Target | None = None,
        limit: int | None = None,
        cursor: JobRecord | int | None = None,
        newest_first: bool = False,
        latest_only: bool = False,
    ) -> list[JobRecord]:
        return self._run(
            lambda queue: queue.find(
                *states,
                processor=processor,
                limit=limit,
                cursor=cursor,
                newest_first=newest_first,
                latest_only=latest_only,
            )
        )

    def counts(self) -> dict[str, Counts]:
        return self._run(lambda queue: queue.counts())

    def overview(self) -> QueueOverview:
        return self._run(lambda queue: queue.overview())

    # Control

    def release(self, job: AnyJob) -> None:
        self._run(lambda queue: queue.release(_plain(job)))

    def cancel(self, job: AnyJob) -> bool:
        return self._run(lambda queue: queue.cancel(_plain(job)))

    def retry(self, job: AnyJob) -> ClientJob[Any]:
        return ClientJob(self._line, self._run(lambda queue: queue.retry(_plain(job))))

    def pause(self, processor: Target) -> None:
        self._run(lambda queue: queue.pause(processor))

    def resume(self, processor: Target) -> None:
        self._run(lambda queue: queue.resume(processor))

    def purge(
        self, *states: JobState | str, processor: Target | None = None, older_than: Duration | None = None
    ) -> int:
        return self._run(lambda queue: queue.purge(*states, processor=processor, older_than=older_than))

    # Life cycle

    def close(self) -> None:
        """Let go of the store. Callers that still wait, and later ones, get `QueueClosedError`."""
        self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self._line.store!r}>"


def connect(
    store: Store | str,
    router: Routes | None = None,
    *,
    serde: Serde = JSON,
    max_payload_bytes: int = MAX_PAYLOAD_BYTES,
    telemetry: bool | TelemetryConfig = False,
    metrics: bool | MetricsConfig = False,
) -> Client:
    """Open a store for code with no trio loop. It runs no job; with a `router` it checks payloads."""
    if store is None:
        raise TypeError(check.complaint("store", store, "give the store that the workers use"))
    opened = as_store(store)
    opener = partial(
        open_queue,
        as_router(() if router is None else router),
        store=opened,
        start=False,
        serde=serde,
        max_payload_bytes=max_payload_bytes,
        telemetry=telemetry,
        metrics=metrics,
    )
    return Client(_Line(opened, opener))
