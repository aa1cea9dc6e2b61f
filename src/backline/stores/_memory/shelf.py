"""Finished jobs of one outcome, oldest first."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain

from ..._model.run import Run

NAMED_JOBS_LAST = 86400.0


class Shelf:
    """With a `capacity` it is shared by every processor that has no retention of its own."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.runs: OrderedDict[str, Run] = OrderedDict()
        #: Over capacity, but kept for a day so that their ids still tell a duplicate.
        self.named: OrderedDict[str, Run] = OrderedDict()

    def remove(self, job_id: str) -> None:
        if self.runs.pop(job_id, None) is None:
            self.named.pop(job_id, None)

    def put_oldest(self, run: Run) -> None:
        self.runs[run.job_id] = run
        self.runs.move_to_end(run.job_id, last=False)

    def trim(self, now: float, drop: Callable[[Run], object]) -> None:
        runs, named, capacity = self.runs, self.named, self.capacity
        while len(runs) > capacity:
            job_id, run = runs.popitem(False)
            if run.terms.named:
                named[job_id] = run
            else:
                drop(run)
        while named and age(next(iter(named.values())), now) >= NAMED_JOBS_LAST:
            drop(named.popitem(False)[1])

    def of(self, processor: str) -> tuple[int, Iterator[Run]]:
        """How many of the jobs are this processor's, and which."""
        if self.capacity == math.inf:
            return len(self.runs), iter(self.runs.values())
        runs = [run for run in chain(self.named.values(), self.runs.values()) if run.processor == processor]
        return len(runs), iter(runs)


def age(run: Run, now: float) -> float:
    assert run.finished_at is not None
    return now - run.finished_at
