"""The operations that only read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import time

from ..._model.run import Run
from ..._model.states import Counts
from ..port import Lock, Overview, Query
from .database import LISTS, NUMBERS, Database, to_json
from .ledger import Ledger
from .rows import (
    BACKOFF,
    CANCELLED,
    DELAYED,
    FAILED,
    LAST_CHANCE,
    PENDING,
    READY,
    RUNNING,
    STATE_OF,
    SUCCESS,
    Row,
    escape,
    unescape,
)
from .tables import ROWS, Line, Tables, by_seq

_LATER = to_json([DELAYED, BACKOFF])


class Reading:
    def __init__(self, db: Database, is_dead: Callable[[str], bool]) -> None:
        self._db = db
        self._tables = Tables(db)
        self._ledger = Ledger(self._tables)
        self._is_dead = is_dead

    def get(self, job_ids: Sequence[str]) -> list[Run | None]:
        stored_ids = list(map(escape, job_ids))
        self._tables.load(stored_ids)
        rows = list(map(self._tables.rows.__getitem__, stored_ids))
        runs = iter(self._tables.runs_of([row for row in rows if row]))
        return [next(runs) if row else None for row in rows]

    def history(self, job_id: str) -> list[Run]:
        self._tables.save()
        return self._tables.runs_of(sorted(self._db.read("history", ROWS, escape(job_id)), key=by_seq))

    def find(self, query: Query) -> list[Run]:
        lines = [line.id for line in self._tables.lines.values() if query.processor in (None, line.name)]
        stages = [
            stage
            for stage in range(FAILED if query.latest_only else 0, len(STATE_OF))
            if not query.states or STATE_OF[stage] in query.states
        ]
        order, start = ("newest_first", sys.maxsize) if query.newest_first else ("oldest_first", 0)
        beyond = start if query.beyond is None else max(0, min(query.beyond, sys.maxsize))
        self._tables.save()
        seqs = self._db.read(
            order, NUMBERS, to_json(lines), to_json(stages), beyond, min(query.limit, sys.maxsize)
        )
        return self._tables.runs_of(sorted(self._rows_by_seq(seqs), key=by_seq, reverse=query.newest_first))

    def _rows_by_seq(self, seqs: Sequence[int]) -> list[Row]:
        if seqs:
            self._tables.save()
        return self._db.read_each("by_seq", ROWS, seqs)

    def busy(self, processors: Sequence[str], within: float) -> bool:
        lines = list(filter(None, map(self._tables.lines.get, processors)))
        if any(line.counts[RUNNING] or self._has_more_to_come(line, within) for line in lines):
            return True
        return not {key.processor for key in self._ledger.keys.holds()}.isdisjoint(line.id for line in lines)

    def _has_more_to_come(self, line: Line, within: float) -> bool:
        if line.paused:
            return False
        if line.counts[READY] or line.counts[LAST_CHANCE] or line.counts[BACKOFF]:
            return True
        return (due_at := self._first_due(line)) is not None and due_at <= time() + max(within, 0)

    def overview(self) -> Overview:
        lines = self._tables.lines.values()
        return Overview(
            now=time(),
            counts={line.name: _counts_of(line) for line in lines if any(line.counts)},
            paused=frozenset(line.name for line in lines if line.paused),
            cursors={unescape(name): unescape(value) for name, value in self._db.read("cursors", LISTS)},
            locks={name: lock for name, lock in self._locks().items() if lock},
        )

    def _first_due(self, line: Line) -> float | None:
        if not (line.counts[DELAYED] or line.counts[BACKOFF]):
            return None
        self._tables.save()
        return float(self._db.run("first_due", line.id, _LATER))

    def _locks(self) -> dict[str, Lock | None]:
        """None for one that has expired or whose owner is dead."""
        now, locks = time(), {}
        for name, owner, note, until in self._db.read("locks", LISTS):
            lock = Lock(unescape(owner), unescape(note))
            locks[unescape(name)] = lock if until > now and not self._is_dead(lock.owner) else None
        return locks


def _counts_of(line: Line) -> Counts:
    counts = line.counts
    return Counts(
        counts[PENDING], line.waiting(), counts[RUNNING], counts[SUCCESS], counts[FAILED], counts[CANCELLED]
    )
