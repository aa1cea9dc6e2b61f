"""What a queue or a reaper tells its listeners. Each event is sent once its change is stored."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs

from ._model.record import JobRecord

__all__ = [
    "Added",
    "Cancelled",
    "Event",
    "Failed",
    "InternalError",
    "LeadershipAcquired",
    "LeadershipLost",
    "Progress",
    "QueueStarted",
    "QueueStopped",
    "Retrying",
    "Stalled",
    "Started",
    "Succeeded",
]


@attrs.frozen
class Event:
    """The base of all events. Listen to it to get every one."""

    name: ClassVar[str]


@attrs.frozen
class Added(Event):
    """A job was added, or given a fresh run by `retry`. A duplicate sends nothing."""

    name: ClassVar[str] = "added"
    record: JobRecord


@attrs.frozen
class Started(Event):
    name: ClassVar[str] = "started"
    record: JobRecord


@attrs.frozen
class Progress(Event):
    name: ClassVar[str] = "progress"
    record: JobRecord


@attrs.frozen
class Succeeded(Event):
    name: ClassVar[str] = "succeeded"
    record: JobRecord


@attrs.frozen
class Cancelled(Event):
    name: ClassVar[str] = "cancelled"
    record: JobRecord


@attrs.frozen
class Failed(Event):
    """A run failed."""

    name: ClassVar[str] = "failed"
    record: JobRecord
    #: The job's next run, or None if it has failed for good.
    rescheduled: JobRecord | None
    #: The exception, or what the handler returned in `Err`.
    error: Any


@attrs.frozen
class Retrying(Event):
    """Follows `Failed` when another attempt is due in `delay` seconds."""

    name: ClassVar[str] = "retrying"
    record: JobRecord
    #: The attempt that failed.
    attempt: int
    delay: float


@attrs.frozen
class QueueStarted(Event):
    name: ClassVar[str] = "start"


@attrs.frozen
class QueueStopped(Event):
    name: ClassVar[str] = "stop"


@attrs.frozen
class Stalled(Event):
    """The reaper took a run from a worker that died or let its lease run out."""

    name: ClassVar[str] = "stalled"
    job_id: str


@attrs.frozen
class LeadershipAcquired(Event):
    name: ClassVar[str] = "leadership_acquired"


@attrs.frozen
class LeadershipLost(Event):
    name: ClassVar[str] = "leadership_lost"


@attrs.frozen
class InternalError(Event):
    """Something outside any handler went wrong, such as the store or a resource, and will be tried again."""

    name: ClassVar[str] = "error"
    error: BaseException
