"""Who is working on a store. Each running queue says so in a lock of its own."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime

import attrs

_LOCK_PREFIX = "worker:"


@attrs.frozen
class WorkerInfo:
    id: str
    host: str
    pid: int
    started_at: datetime
    #: Each processor that it serves, with its concurrency.
    processors: Mapping[str, int]

    @property
    def lock_name(self) -> str:
        return _LOCK_PREFIX + self.id

    def to_note(self) -> str:
        import json

        return json.dumps([self.host, self.pid, self.started_at.timestamp(), self.processors])


def workers_in(locks: Mapping[str, tuple[str, str]]) -> list[WorkerInfo]:
    import json

    workers = []
    for name, (owner, note) in locks.items():
        if name.startswith(_LOCK_PREFIX):
            host, pid, started_at, processors = json.loads(note)
            workers.append(WorkerInfo(owner, host, pid, datetime.fromtimestamp(started_at, UTC), processors))
    return sorted(workers, key=lambda worker: worker.started_at)
