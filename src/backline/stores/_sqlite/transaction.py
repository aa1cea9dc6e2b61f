"""The port's operations, within one transaction.

An operation that raises a `WorkerError` has changed nothing. The caller's runs are left alone until the
commit has succeeded, so that a transaction can be tried again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from time import time
from typing import Any

from ..._model.errors import JobNotFoundError, WorkerError
from ..._model.run import Lease, Outcome, ProgressMark, Run
from ..._model.states import Counts, JobState
from .. import port
from ..port import Call, Changed, Claimed, Cursor, Expiry, Lock, Notice, Overview, Pruned, Query, Settled
from .database import LISTS, NUMBERS, portions, to_json
from .intake import Add, Intake
from .ledger import Ledger
from .rows import (
    BACKOFF,
    CANCELLED,
    DELAYED,
    ENDED_STAGE,
    FAILED,
    LAST_CHANCE,
    PENDING,
    READY,
    RUNNING,
    STATE_OF,
    SUCCESS,
    Row,
    dump_lease,
    dump_notes,
    escape,
    load_lease,
    unescape,
)
from .tables import ROWS, Line, Tables, by_seq, in_order
from .ties import Key

_LATER = to_json([DELAYED, BACKOFF])
# An add this large takes long enough to write for a lease that starts before the writing to suffer.
_LARGE_ADD = 10_000


class Transaction:
    def __init__(self, tables: Tables, is_dead: Callable[[str], bool]) -> None:
        self._tables = tables
        self._db = tables.db
        self._ledger = Ledger(tables)
        self._is_dead = is_dead
        self._stamps: list[Callable[[], None]] = []

    def perform(self, calls: Sequence[Call], write: bool) -> tuple[list[Any], Notice | None]:
        """Without `write` it takes the write lock only if it must, and raises at once if it cannot."""
        self._tables.begin(write)
        answers: list[Any] = []
        for name, group in groupby(calls, key=itemgetter(0)):
            if name == "add":
                answers += self._add_all([arguments for _, arguments in group])
                continue
            for _, arguments in group:
                try:
                    answers.append(getattr(self, name)(*arguments))
                except WorkerError as error:
                    answers.append(error)
        notice = self._ledger.commit()
        for stamp in self._stamps:
            stamp()
        return answers, notice

    def _latest(self, job_id: str) -> Row:
        self._tables.load([stored_id := escape(job_id)])
        if (row := self._tables.rows[stored_id]) is None:
            raise JobNotFoundError.of(job_id)
        return row

    def _run_of(self, row: Row) -> Run:
        return self._tables.runs_of([row])[0]

    def _guard(self, runs: Sequence[Run]) -> list[Row | None]:
        """Each run's row, if it is still under the same claim."""
        job_ids = [escape(run.job_id) for run in runs]
        self._tables.load(job_ids)
        rows: list[Row | None] = []
        lease, text = None, ""
        for run, row in zip(runs, map(self._tables.rows.__getitem__, job_ids), strict=True):
            if run.lease is not lease:
                lease, text = run.lease, dump_lease(run.lease) if run.lease else ""
            rows.append(
                row if row and row.stage == RUNNING and row.seq == run.seq and row.lease == text else None
            )
        return rows

    def _hold_of(self, run: Run) -> Key | None:
        if run.terms.key is None or (line := self._tables.lines.get(run.processor)) is None:
            return None
        key = self._ledger.keys.get(line.id, run.terms.key)
        return key if key.hold_seq == run.seq else None

    # Producers

    def _add_all(self, adds: Sequence[Add]) -> list[Mapping[int, Run] | WorkerError]:
        intake, before = Intake(self._ledger, time()), self._tables.clock
        self._stamps.append(intake.stamp)
        answers = intake.add_all(adds)
        if self._tables.clock - before > _LARGE_ADD:
            self._tables.save()
        return answers

    def advance(self, name: str, expected: str | None, value: str | None, runs: Sequence[Run]) -> Cursor:
        stored = self._db.run("cursor", escape(name))
        current = None if stored is None else unescape(stored)
        if value is None or current != expected:
            return Cursor(current, time())
        if isinstance(refusal := self._add_all([(runs, {})])[0], WorkerError):
            raise refusal
        self._db.run("save_cursor", escape(name), escape(value))
        return Cursor(value, time())

    # Workers

    def claim(self, processor: str, limit: int, lease: Lease, last_chance: bool) -> Claimed:
        tables, ledger, now = self._tables, self._ledger, time()
        line = tables.lines.get(processor)
        if line is None or line.paused:
            return Claimed([], None, False)
        if (due_at := self._first_due(line)) is not None and due_at <= now:
            for row in sorted(tables.search("due", line.id, DELAYED, BACKOFF, now), key=in_order):
                ledger.join(row, tables.tick())
            due_at = self._first_due(line)
        counts = line.counts
        rows = tables.front(line, LAST_CHANCE, min(limit, 1)) if last_chance and counts[LAST_CHANCE] else []
        if counts[READY]:
            rows += tables.front(line, READY, limit - len(rows))
        runs = self._begin(list(next(portions(rows, [row.size for row in rows]))), lease) if rows else []
        if counts[READY]:
            return Claimed(runs, 0.0, counts[LAST_CHANCE] > 0)
        ledger.filled.discard(processor)
        return Claimed(runs, None if due_at is None else due_at - now, counts[LAST_CHANCE] > 0)

    def _first_due(self, line: Line) -> float | None:
        if not (line.counts[DELAYED] or line.counts[BACKOFF]):
            return None
        self._tables.save()
        return float(self._db.run("first_due", line.id, _LATER))

    def _begin(self, rows: list[Row], lease: Lease) -> list[Run]:
        now = time()
        self._tables.start(rows, dump_lease(lease), now, _finite(now + lease.seconds))
        self._ledger.changed += [row.job_id for row in rows]
        if with_terms := [row for row in rows if row.terms]:
            self._ledger.begin_keys(with_terms)
        return self._tables.runs_of(rows)

    def settle(self, outcomes: Sequence[Outcome]) -> Settled:
        ledger, now = self._ledger, time()
        rows = self._guard([outcome[0] for outcome in outcomes])
        self._expect(rows, outcomes)
        refused: set[int] = set()
        doomed: list[str] = []
        handed_back: dict[int, tuple[Row, Run]] = {}
        successors: dict[int, int] = {}
        for index, (given, state, detail) in enumerate(outcomes):
            if (row := rows[index]) is None or row.stage != RUNNING or row.seq in handed_back:
                refused.add(index)
                if key := self._hold_of(given):
                    ledger.end_hold(key, now)
            elif state is STATE_OF[SUCCESS]:
                ledger.succeed(row, given.terms, detail, now)
            else:
                run = self._tables.outline(row)
                run.conclude(state, detail, now)
                if state is JobState.WAITING and detail is None:
                    handed_back[row.seq] = row, run
                    continue
                ledger.leave_worker(row, run, now, doomed)
                if run.successor is not None:
                    successors[index] = run.successor.seq
        for row, run in reversed(handed_back.values()):
            ledger.hand_back(row, run)
        self._stamps.append(partial(_stamp_outcomes, outcomes, refused, successors, now))
        return Settled(refused, doomed)

    def _expect(self, rows: list[Row | None], outcomes: Sequence[Outcome]) -> None:
        """Load what the outcomes will touch, in a few statements instead of a few for each."""
        accepted = [(row, *outcome) for row, outcome in zip(rows, outcomes, strict=True) if row]
        self._ledger.keys.load_for([row for row, run, _, _ in accepted if run.terms.key is not None])
        if self._tables.has_waits:
            graph = self._ledger.graph
            graph.expect_success([row.job_id for row, _, state, _ in accepted if state is STATE_OF[SUCCESS]])
            failed = [(row, detail) for row, _, state, detail in accepted if state is JobState.FAILED]
            graph.expect_spread([row.job_id for row, failure in failed if failure.retry_in is None], PENDING)

    def report(self, marks: Sequence[tuple[Run, ProgressMark]]) -> Collection[int]:
        refused = set()
        for index, row in enumerate(self._guard([run for run, _ in marks])):
            if row is None:
                refused.add(index)
                continue
            given, mark = marks[index]
            run = self._tables.outline(row)
            run.progress = mark
            row.notes = dump_notes(run)
            self._tables.touch(row)
            self._ledger.changed.append(row.job_id)
            self._stamps.append(partial(setattr, given, "progress", mark))
        return refused

    def renew(self, runs: Sequence[Run]) -> Mapping[int, port.Revocation]:
        now, lost = time(), {}
        for index, (run, row) in enumerate(zip(runs, self._guard(runs), strict=True)):
            if row is not None and row.lease is not None:
                row.deadline = _deadline(row.lease, now)
                self._tables.touch(row)
                continue
            lost[index] = run
            if (key := self._hold_of(run)) and key.hold_lease is not None:
                key.hold_until = _deadline(key.hold_lease, now)
                self._ledger.keys.touch(key)
        stored = self._rows_by_seq([run.seq for run in lost.values()])
        cancelled = {row.seq for row in stored if STATE_OF[row.stage] is JobState.CANCELLED}
        return {index: "cancelled" if run.seq in cancelled else "lease_lost" for index, run in lost.items()}

    # Control

    def cancel(self, job_id: str) -> Changed:
        if (row := self._latest(job_id)).stage <= SUCCESS:
            return Changed([], [])
        doomed: list[str] = []
        self._ledger.cancel(row, time(), doomed)
        return Changed([self._run_of(row)], doomed)

    def release(self, job_id: str) -> Run:
        row, graph = self._latest(job_id), self._ledger.graph
        node = graph.node(row.job_id) if self._tables.terms_of(row).after else None
        if row.stage != PENDING or (node and not node.held):
            raise port.not_held(self._tables.outline(row))
        if node:
            node.held = 0
            graph.touch(node)
        if not (node and node.unmet):
            self._ledger.unblock(row, time())
        return self._run_of(row)

    def retry(self, job_id: str) -> Run:
        ended = self._tables.outline(row := self._latest(job_id))
        if row.stage not in (FAILED, CANCELLED):
            raise port.not_retryable(ended)
        if ended.terms.after and self._ledger.graph.node(row.job_id).broken:
            raise port.parent_has_failed(ended)
        if (key := self._ledger.key_of(row)) and key.next is not None:
            raise port.key_is_taken(ended)
        return self._run_of(self._ledger.retry(row, time()))

    def pause(self, processor: str, paused: bool) -> None:
        self._tables.line(processor).paused = paused
        self._ledger.work.add(processor)

    # Reading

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

    # Upkeep

    def _deadlines(self) -> list[tuple[str, float]]:
        """Leases that are in use, each with a deadline. The earliest deadline is among them."""
        self._tables.save()
        holds = [[key.hold_lease, key.hold_until] for key in self._ledger.keys.holds()]
        return [(lease, deadline) for lease, deadline in self._db.read("leases", LISTS, RUNNING) + holds]

    def _is_void(self, lease: str) -> bool:
        return self._is_dead(load_lease(lease).worker)

    def expiry(self) -> Expiry | None:
        deadlines, now = self._deadlines(), time()
        return min(
            (
                Expiry(0.0, 0.0)
                if self._is_void(lease)
                else Expiry(deadline - now, load_lease(lease).seconds)
                for lease, deadline in deadlines
            ),
            default=None,
        )

    def reap(self, limit: int) -> Changed:
        tables, ledger, now = self._tables, self._ledger, time()
        void = list(filter(self._is_void, {lease for lease, _ in self._deadlines()}))
        expired: dict[int, Row | Key] = {
            row.seq: row for row in tables.search("expired", RUNNING, now, to_json(void), limit)
        }
        for key in ledger.keys.holds():
            if key.hold_seq and key.hold_until and (key.hold_until <= now or key.hold_lease in void):
                expired[key.hold_seq] = key
        turns = [expired[seq] for seq in sorted(expired)[:limit]]
        rows = [row for row in turns if isinstance(row, Row)]
        ledger.keys.load_for(rows)
        stalled = tables.runs_of(rows)
        runs = iter(stalled)
        doomed: list[str] = []
        for turn in turns:
            if isinstance(turn, Key):
                ledger.end_hold(turn, now)
            else:
                (run := next(runs)).stall(now)
                ledger.leave_worker(turn, run, now, doomed)
                ledger.revoked.append(turn.job_id)
        return Changed(stalled, doomed)

    def _locks(self) -> dict[str, Lock | None]:
        """None for one that has expired or whose owner is dead."""
        now, locks = time(), {}
        for name, owner, note, until in self._db.read("locks", LISTS):
            lock = Lock(unescape(owner), unescape(note))
            locks[unescape(name)] = lock if until > now and not self._is_dead(lock.owner) else None
        return locks

    def lock(self, name: str, owner: str, ttl: float, note: str) -> bool:
        locks = self._locks()
        if (held := locks.get(name)) and held.owner != owner:
            return False
        if held and not ttl:
            locks[name] = None
            self._ledger.vacancy = True
        self._db.write_each("delete_locks", [escape(other) for other, lock in locks.items() if not lock])
        if ttl:
            self._db.run("save_lock", escape(name), escape(owner), escape(note), _finite(time() + ttl))
        return bool(ttl)

    def prune(
        self, processor: str, state: JobState, max_age: float | None, max_count: int | None, limit: int
    ) -> Pruned:
        if (line := self._tables.lines.get(processor)) is None:
            return Pruned(0, None)
        self._ledger.graph.reshelve_spared()
        stage, now = ENDED_STAGE[state], time()
        excess = 0 if max_count is None else line.shelved[stage] - max_count
        # Mostly the oldest job stays, and there is no need to read the rest.
        for count in 1, limit + 1:
            rows = self._tables.front(line, stage, min(count, line.shelved[stage]))
            for index, row in enumerate(rows):
                left = None if max_age is None else (row.finished_at or now) + max_age - now
                if index >= excess and (left is None or left > 0):
                    return Pruned(self._ledger.remove(rows[:index]), left)
        return Pruned(self._ledger.remove(rows[:limit]), 0.0 if len(rows) > limit else None)

    def forget(self, job_ids: Sequence[str]) -> None:
        stored_ids = dict.fromkeys(map(escape, job_ids))
        self._tables.load(stored_ids)
        self._ledger.graph.reshelve_spared()
        rows = map(self._tables.rows.__getitem__, stored_ids)
        self._ledger.remove([row for row in rows if row and row.stage <= SUCCESS])


def _finite(moment: float) -> float:
    """JSON has no infinity."""
    return min(moment, 1e300)


def _deadline(lease: str, now: float) -> float:
    return _finite(now + load_lease(lease).seconds)


def _counts_of(line: Line) -> Counts:
    counts = line.counts
    return Counts(
        counts[PENDING], line.waiting(), counts[RUNNING], counts[SUCCESS], counts[FAILED], counts[CANCELLED]
    )


def _stamp_outcomes(
    outcomes: Sequence[Outcome], refused: Collection[int], successors: Mapping[int, int], now: float
) -> None:
    for index, (run, state, detail) in enumerate(outcomes):
        if index not in refused:
            run.conclude(state, detail, now)
            if run.successor is not None:
                run.successor.seq = successors[index]
