"""Callers of `process_now`, and the deadlocks that they can cause from inside a run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from .._concurrency import Wakeup
from .._model.errors import NotifyQueueStoppedError
from .._model.result import Result


class Waiter:
    __slots__ = ("_result", "_wakeup", "answered", "ref")

    def __init__(self, ref: Hashable) -> None:
        self.ref = ref
        self.answered = False
        self._result: Result[Any, Any] | None = None
        self._wakeup = Wakeup()

    def answer(self, result: Result[Any, Any] | None) -> None:
        """None says that the queue has stopped and there will be no result."""
        self.answered = True
        self._result = result
        self._wakeup.set()

    async def wait(self) -> Result[Any, Any]:
        await self._wakeup.wait()
        if self._result is None:
            raise stopped_error(self.ref)
        return self._result


def stopped_error(ref: Hashable) -> NotifyQueueStoppedError:
    return NotifyQueueStoppedError(
        f"the notify queue stopped before it could process {ref!r}", details={"ref": ref}
    )


class NestedWaits:
    """Which runs are waiting, each in its slot, for a run of some other reference."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._by_run: dict[Hashable, set[Waiter]] = {}

    def add(self, run: Hashable, waiter: Waiter) -> None:
        """Record the wait, unless it could never end."""
        if reason := self._deadlock(run, waiter.ref):
            raise RuntimeError(
                f"process_now({waiter.ref!r}) in the run of {run!r} would wait forever, "
                f"because {reason}; call enqueue() instead"
            )
        self._by_run.setdefault(run, set()).add(waiter)

    def remove(self, run: Hashable, waiter: Waiter) -> None:
        self._by_run[run].remove(waiter)
        if not self._by_run[run]:
            del self._by_run[run]

    def awaited(self) -> set[Hashable]:
        return {ref for run in self._by_run for ref in self._awaited_by(run)}

    def _awaited_by(self, run: Hashable) -> Iterator[Hashable]:
        return (waiter.ref for waiter in self._by_run.get(run, ()) if not waiter.answered)

    def _deadlock(self, run: Hashable, ref: Hashable) -> str | None:
        if run in {ref}:
            return "a reference's next run starts only after its current one"
        if run in self._needed_by(ref):
            return f"the run of {ref!r} is itself waiting for {run!r}"
        blocked = {run, *(other for other in self._by_run if set(self._awaited_by(other)))}
        if len(blocked) >= self._slots:
            return f"every slot of concurrency={self._slots} would be waiting for another run"
        return None

    def _needed_by(self, ref: Hashable) -> set[Hashable]:
        needed: set[Hashable] = set()
        frontier = {ref}
        while frontier := {awaited for run in frontier for awaited in self._awaited_by(run)} - needed:
            needed |= frontier
        return needed
