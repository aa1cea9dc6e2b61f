"""The runs that a transaction has at hand, and the changes that it has yet to write.

Operations change `Row` objects, and `save` writes them in a few statements, however many there are. A job
that is added and claimed in one exchange is thus written once. A row that is not at hand is unchanged, so
a look-up by id needs no `save` first; a search does.

The processors and this connection's running rows are kept for the next transaction, for as long as nobody
else writes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Final

import attrs
import msgspec

from ..._model.run import DEFAULT_TERMS, Run, Terms
from .database import LISTS, Database, portions
from .rows import (
    BEHIND_KEY,
    PENDING,
    READY,
    RUNNING,
    STATE_OF,
    SUCCESS,
    Row,
    escape,
    load_terms,
    to_run,
    unescape,
)

ROWS: Final = msgspec.json.Decoder(list[Row])
in_order: Final = attrgetter("rank", "place")
by_seq: Final = attrgetter("seq")


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Line:
    """A row of the `processors` table."""

    id: int
    name: str
    paused: bool = False
    counts: list[int] = attrs.Factory(lambda: [0] * len(STATE_OF))
    shelved: list[int] = attrs.Factory(lambda: [0] * (SUCCESS + 1))

    def waiting(self) -> int:
        return sum(self.counts[READY : BEHIND_KEY + 1])


class Tables:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.lines: dict[str, Line] = {}
        self.line_by_id: dict[int, Line] = {}
        #: Gives out every `seq` and `place`.
        self.clock = 0
        #: False if no job waits for another.
        self.has_waits = False
        #: Jobs' latest runs. None is a job that is known not to exist.
        self.rows: dict[str, Row | None] = {}
        #: Rows that became ready in this transaction, by processor and `seq`.
        self.joined: dict[int, dict[int, Row]] = {}
        self.changed_lines: set[Line] = set()
        self._version: int | None = None
        self._kept: dict[str, Row] = {}
        self._terms: dict[str | None, Terms] = {None: DEFAULT_TERMS}
        self._saved_up_to = 0
        self._new: list[Row] = []
        self._changed: dict[int, Row] = {}
        self._payloads: dict[int, bytes] = {}
        self._begun: list[tuple[list[int], float, str, float]] = []
        self._completed: list[tuple[list[Row], list[bytes], float]] = []

    # The transaction

    def begin(self, write: bool) -> None:
        db = self.db
        db.begin(write)
        # A reader sees the version only once it has read something.
        if not write or db.version() != self._version:
            self._catch_up()
            if db.version() != self._version:
                self._kept.clear()
        self._saved_up_to = self.clock

    def _catch_up(self) -> None:
        lines, self.has_waits = self.db.run("changed_lines", self.clock)
        for number, name, paused, counts, shelved, clock in LISTS.decode(lines):
            line = Line(number, unescape(name), bool(paused), counts, shelved)
            self.lines[line.name] = self.line_by_id[number] = line
            self.clock = max(self.clock, clock)

    def save(self) -> None:
        db = self.db
        if self._new:
            db.write_each("insert_runs", self._new)
            self._new = []
        self._saved_up_to = self.clock
        if self._payloads:
            db.write_bytes("save_payloads", list(self._payloads.values()), [list(self._payloads)])
            self._payloads = {}
        for seqs, now, lease, deadline in self._begun:
            db.write_each("begin_runs", seqs, RUNNING, now, lease, deadline)
        for rows, results, now in self._completed:
            columns = [row.seq for row in rows], [row.place for row in rows]
            db.write_bytes("complete_runs", results, columns, SUCCESS, now)
        self._begun, self._completed = [], []
        # Last, because these are written as they are now, whatever else happened to them before.
        if self._changed:
            db.write_each("update_runs", list(self._changed.values()))
            self._changed = {}

    def commit(self) -> None:
        self.save()
        if self.changed_lines:
            self.clock += 1
            lines = [(it.id, escape(it.name), it.paused, it.counts, it.shelved) for it in self.changed_lines]
            self.db.write_each("save_lines", lines, self.clock)
            self.changed_lines.clear()
        self.db.commit()
        self._version = self.db.version()
        for job_id, row in self.rows.items():
            if row is not None and row.stage == RUNNING:
                self._kept[job_id] = row
        self.rows, self.joined, self._terms = {}, {}, {None: DEFAULT_TERMS}

    # Reading

    def line(self, processor: str) -> Line:
        """The processor's row, to be changed."""
        if (line := self.lines.get(processor)) is None:
            line = Line(len(self.lines) + 1, processor)
            self.lines[processor] = self.line_by_id[line.id] = line
        self.changed_lines.add(line)
        return line

    def load(self, job_ids: Iterable[str]) -> None:
        """Bring these jobs into `rows`."""
        rows, kept, missing = self.rows, self._kept, []
        for job_id in job_ids:
            if job_id not in rows:
                rows[job_id] = row = kept.pop(job_id, None)
                if row is None:
                    missing.append(job_id)
        if missing:
            for row in self.db.read_each("latest", ROWS, missing):
                rows[row.job_id] = row

    def latest(self, job_id: str) -> Row:
        """The latest run of a job that is known to exist."""
        self.load((job_id,))
        row = self.rows[job_id]
        assert row is not None
        return row

    def search(self, query: str, *arguments: Any) -> list[Row]:
        """The latest runs that a query finds, in no order, to be changed."""
        self.save()
        rows, kept, found = self.rows, self._kept, self.db.read(query, ROWS, *arguments)
        for index, row in enumerate(found):
            job_id = row.job_id
            found[index] = rows[job_id] = rows.get(job_id) or kept.pop(job_id, row)
        return found

    def front(self, line: Line, stage: int, limit: int) -> list[Row]:
        if limit <= 0:
            return []
        found = [row for row in self.joined.get(line.id, {}).values() if row.stage == stage]
        if stage != READY or len(found) < line.counts[READY]:
            found = self.search("front", line.id, stage, min(limit, 2**62))
        found.sort(key=in_order)
        return found[:limit]

    def terms_of(self, row: Row) -> Terms:
        if (terms := self._terms.get(row.terms)) is None:
            terms = self._terms[row.terms] = load_terms(row.terms)
        return terms

    def outline(self, row: Row) -> Run:
        """The run without its payload and result, for working out a transition."""
        return to_run(row, self.line_by_id[row.processor].name, self.terms_of(row))

    def runs_of(self, rows: Sequence[Row]) -> list[Run]:
        runs = []
        unsaved, lines, terms_of = self._payloads, self.line_by_id, self.terms_of
        for portion in portions(rows):
            stored = [row for row in portion if (row.payload or row.seq) not in unsaved]
            data = self._read_bytes("payloads", [row.payload or row.seq for row in stored], stored)
            done = [row for row in portion if row.stage == SUCCESS]
            if done and self._completed:
                self.save()
            results = self._read_bytes("results", [row.seq for row in done], done)
            for row in portion:
                key = row.payload or row.seq
                payload = unsaved[key] if key in unsaved else data.get(key, b"")
                runs.append(
                    to_run(row, lines[row.processor].name, terms_of(row), payload, results.get(row.seq))
                )
        return runs

    def _read_bytes(self, query: str, ids: list[int], rows: list[Row]) -> dict[int, bytes]:
        return self.db.read_bytes(query, ids, [row.size for row in rows]) if rows else {}

    # Writing

    def create(
        self, job_id: str, line: Line, priority: int, now: float, run_at: float, terms: str | None
    ) -> Row:
        """A pending run that is its job's latest. `line` must come from `line()`."""
        seq = self.clock = self.clock + 1
        row = Row(seq, job_id, line.id, PENDING, 0, None, priority, now, run_at, None, terms, None)
        line.counts[PENDING] += 1
        self.rows[job_id] = row
        self._new.append(row)
        return row

    def set_payload(self, row: Row, data: bytes) -> None:
        row.payload, row.size = None, len(data)
        self._payloads[row.seq] = data

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def touch(self, row: Row) -> None:
        """Call it after changing a row's fields."""
        if row.seq <= self._saved_up_to:
            self._changed[row.seq] = row

    def move(self, row: Row, stage: int, rank: float = 0, place: int | None = None) -> None:
        self._shift(row, stage, rank, place)
        self.touch(row)

    def _shift(self, row: Row, stage: int, rank: float, place: int | None) -> None:
        line = self.line_by_id[row.processor]
        self.changed_lines.add(line)
        was = row.stage
        line.counts[was] -= 1
        line.counts[stage] += 1
        if was <= SUCCESS and row.place is not None:
            line.shelved[was] -= 1
        if stage <= SUCCESS and place is not None:
            line.shelved[stage] += 1
        row.stage, row.rank, row.place = stage, rank, place

    # The two changes that every job goes through set most columns alike for a batch, which halves the cost.

    def start(self, rows: list[Row], lease: str, now: float, deadline: float) -> None:
        for row in rows:
            self._shift(row, RUNNING, 0, None)
            row.started_at, row.lease, row.deadline = now, lease, deadline
        if seqs := [row.seq for row in rows if row.seq <= self._saved_up_to]:
            self._begun.append((seqs, now, lease, deadline))

    def complete(self, row: Row, result: bytes, now: float) -> None:
        self.clock += 1
        self._shift(row, SUCCESS, 0, self.clock)
        row.finished_at, row.deadline = now, None
        row.size += len(result)
        if not self._completed or self._completed[-1][2] != now:
            self._completed.append(([], [], now))
        rows, results, _ = self._completed[-1]
        rows.append(row)
        results.append(result)

    def delete(self, rows: Sequence[Row]) -> None:
        """Delete ended jobs with all their runs."""
        self.save()
        job_ids = [row.job_id for row in rows]
        self.db.write_each("delete_payloads", job_ids)
        self.db.write_each("delete_runs", job_ids)
        for row in rows:
            self._shift(row, row.stage, 0, None)
            self.rows[row.job_id] = None
