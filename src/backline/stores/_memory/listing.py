"""Every run in the order of its `seq`, for `find`. It is built on demand, so adding pays nothing."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import takewhile

from ..._model.run import Run


class Listing:
    def __init__(self, latest: dict[str, Run], earlier: dict[str, list[Run]]) -> None:
        """`latest` must be in the order of `seq`."""
        self._latest = latest
        self._earlier = earlier
        # Ids instead of runs, so that a pruned job's payload is freed.
        self._entries: list[tuple[int, str, int]] = []
        self._sweep_at = 0

    def runs(self, beyond: int | None, newest_first: bool) -> Iterator[Run]:
        self._catch_up()
        entries = self._entries
        if newest_first:
            end = len(entries) if beyond is None else bisect_left(entries, beyond, key=_seq)
            places = range(end - 1, -1, -1)
        else:
            places = range(bisect_right(entries, beyond or 0, key=_seq), len(entries))
        return filter(None, (self._resolve(*entries[place]) for place in places))

    def _resolve(self, seq: int, job_id: str, number: int) -> Run | None:
        run = self._latest.get(job_id)
        if run is not None and run.tries.number > number:
            run = self._earlier[job_id][number - 1]
        return run if run is not None and run.seq == seq else None

    def _catch_up(self) -> None:
        seen = self._entries[-1][0] if self._entries else 0
        fresh = []
        for latest in takewhile(lambda run: run.seq > seen, reversed(self._latest.values())):
            for run in (latest, *self._earlier.get(latest.job_id, ())):
                if run.seq > seen:
                    fresh.append((run.seq, run.job_id, run.tries.number))
        self._entries += sorted(fresh)
        if len(self._entries) > self._sweep_at:
            self._entries = [entry for entry in self._entries if self._resolve(*entry)]
            self._sweep_at = 2 * len(self._entries)


def _seq(entry: tuple[int, str, int]) -> int:
    return entry[0]
