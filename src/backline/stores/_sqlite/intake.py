"""`add`: new jobs, duplicates and merges into a key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ..._model.errors import JobNotFoundError, QueueFullError, WorkerError
from ..._model.run import DEFAULT_TERMS, Run, Terms
from ..._model.states import FAILED
from .ledger import Ledger
from .rows import CANCELLED, STATE_OF, Row, apply_notes, dump_terms, escape

Add = tuple[Sequence[Run], Mapping[str, int]]


class Intake:
    """Consecutive calls of `add`, which share their look-ups."""

    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self._tables = ledger.tables
        self._now = now
        self._arrivals: list[tuple[Run, int, int, str | None]] = []
        self._merged: dict[int, tuple[Row, Run]] = {}

    def add_all(self, adds: Sequence[Add]) -> list[Mapping[int, Run] | WorkerError]:
        special = [run for runs, _ in adds for run in runs if run.terms is not DEFAULT_TERMS]
        if special:
            self._look_up(special)
        found: list[dict[int, Row] | WorkerError] = []
        for runs, limits in adds:
            refusal = self._refusal(runs, limits) if limits or special else None
            found.append(refusal or self._add(runs))
        return self._answers(found)

    def stamp(self) -> None:
        now = self._now
        for run, seq, stage, notes in self._arrivals:
            run.arrive(now)
            run.seq, run.state = seq, STATE_OF[stage]
            if notes is not None:
                apply_notes(run, notes)
                if run.state is FAILED:
                    run.finished_at = now

    def _look_up(self, runs: list[Run]) -> None:
        tables = self._tables
        wanted = [escape(run.job_id) for run in runs if run.terms.named]
        wanted += [escape(parent) for run in runs for parent in run.terms.after]
        keyed = [(self._line_id(run), run.terms.key) for run in runs if run.terms.key is not None]
        tables.load(wanted + [key.next for key in self._ledger.keys.load(keyed) if key.next])

    def _line_id(self, run: Run) -> int:
        return (self._tables.lines.get(run.processor) or self._tables.line(run.processor)).id

    def _duplicate_of(self, run: Run) -> Row | None:
        if run.terms.key is not None:
            key = self._ledger.keys.get(self._line_id(run), run.terms.key)
            if key.begun or key.next:
                return None if key.next is None else self._tables.latest(key.next)
        known = self._tables.rows.get(escape(run.job_id))
        return None if known is None or known.stage == CANCELLED else known

    def _refusal(self, runs: Sequence[Run], limits: Mapping[str, int]) -> WorkerError | None:
        tables = self._tables
        earlier: set[str] = set()
        full = {
            name
            for name in {run.processor for run in runs}
            if name in limits and (line := tables.lines.get(name)) and line.waiting() >= limits[name]
        }
        for run in runs:
            terms = run.terms
            for parent in terms.after:
                if parent not in earlier and tables.rows[escape(parent)] is None:
                    return JobNotFoundError.of(parent)
            earlier.add(run.job_id)
            if run.processor in full and not (terms.held or terms.after or self._duplicate_of(run)):
                return QueueFullError.of(run.processor, limits[run.processor])
        return None

    def _add(self, runs: Sequence[Run]) -> dict[int, Row]:
        ledger, tables, now, arrivals = self._ledger, self._tables, self._now, self._arrivals
        duplicates: dict[int, Row] = {}
        terms, text, run_at = DEFAULT_TERMS, None, now
        for index, run in enumerate(runs):
            if run.terms is not DEFAULT_TERMS and (known := self._duplicate_of(run)):
                duplicates[index] = known
                if run.terms.key is not None:
                    self._merged[known.seq] = known, run
                continue
            if run.terms is not terms:
                terms, text, run_at = run.terms, dump_terms(run.terms), _run_at(run.terms, now)
            job_id = escape(run.job_id)
            cancelled = tables.rows.get(job_id)
            row = tables.create(job_id, tables.line(run.processor), terms.priority, now, run_at, text)
            tables.set_payload(row, run.data)
            if terms is DEFAULT_TERMS:
                ledger.join(row, row.seq)
            else:
                ledger.admit(row, terms, cancelled, now)
            arrivals.append((run, row.seq, row.stage, row.notes))
        return duplicates

    def _answers(self, found: list[dict[int, Row] | WorkerError]) -> list[Mapping[int, Run] | WorkerError]:
        tables = self._tables
        for row, run in self._merged.values():
            if (terms := tables.terms_of(row)).headers != run.terms.headers:
                row.terms = dump_terms(attrs.evolve(terms, headers=run.terms.headers))
                tables.touch(row)
            if row.payload is not None:
                tables.touch(row)
            tables.set_payload(row, run.data)
        known = {row.seq: row for rows in found if rows and isinstance(rows, dict) for row in rows.values()}
        runs = dict(zip(known, tables.runs_of(list(known.values())), strict=True)) if known else {}
        answers: list[Any] = found
        for rows in answers:
            if rows and isinstance(rows, dict):
                rows.update({index: runs[row.seq].copy() for index, row in rows.items()})
        return answers


def _run_at(terms: Terms, now: float) -> float:
    run = Run("", "", None, terms)
    run.arrive(now)
    return run.run_at
