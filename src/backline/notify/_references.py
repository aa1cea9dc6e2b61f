"""The four states of a reference, and every transition between them.

    idle ──notify──► pending ──begin──► in flight ──end──► idle
                        ▲                   │ notify
                        │                   ▼
                        └────────end─────  dirty

Two facts make the state: whether a run is wanted, and whether one is in flight. A reference that is
wanted and not in flight stands in the line, exactly once, and `begin` takes only from the line, so its
runs cannot overlap. Notifying a wanted reference changes its request and nothing else. An idle one is
stored nowhere. Nothing here awaits, so each transition is atomic.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any, TypeAlias

import attrs

from ._waiters import Waiter

# A dict serves as an ordered set, from which a cancelled waiter can leave in constant time.
Waiters: TypeAlias = dict[Waiter, None]
# The rule, `force` and the waiters. The garbage collector stops visiting a tuple of plain values,
# which it would not do for a million objects.
Request: TypeAlias = tuple[Any, bool, Waiters | None]


@attrs.frozen
class NotifyStatistics:
    """How many references are in each state. A dirty one also counts as in flight."""

    pending: int
    in_flight: int
    dirty: int


class References:
    __slots__ = ("_in_flight", "_longest_line", "_wanted", "line")

    def __init__(self) -> None:
        self.line: deque[Hashable] = deque()
        self._wanted: dict[Hashable, Request] = {}
        self._in_flight: set[Hashable] = set()
        self._longest_line = 0

    def notify(self, ref: Hashable, rule: object, force: bool) -> bool:
        """Idle to pending, in flight to dirty, or else a merge. True if the line grew."""
        earlier = self._wanted.get(ref)
        if earlier is not None:
            self._wanted[ref] = (rule, force or earlier[1], earlier[2])
            return False
        self._wanted[ref] = (rule, force, None)
        if ref in self._in_flight:
            return False
        self.line.append(ref)
        return True

    def begin(self) -> tuple[Hashable, Request]:
        """Pending to in flight, for the reference at the front of the line."""
        length = len(self.line)
        ref = self.line.popleft()
        request = self._wanted.pop(ref)
        self._in_flight.add(ref)
        if length > self._longest_line:
            self._longest_line = length
        if length <= self._longest_line // 64:
            # A dict keeps its largest table however many keys leave it; a copy gets one that fits.
            self._wanted = dict(self._wanted)
            self._longest_line = length
        return ref, request

    def end(self, ref: Hashable) -> None:
        """In flight to idle, or dirty to pending at the back of the line."""
        self._in_flight.remove(ref)
        if ref in self._wanted:
            self.line.append(ref)

    def drop_wanted(self) -> list[Waiter]:
        """Pending to idle and dirty to in flight, for all. Returns those who waited for the lost runs."""
        waiters = [waiter for _, _, waiting in self._wanted.values() if waiting for waiter in waiting]
        self._wanted.clear()
        self.line.clear()
        return waiters

    def waiters_for_next_run(self, ref: Hashable) -> Waiters:
        rule, force, waiters = self._wanted[ref]
        if waiters is None:
            waiters = {}
            self._wanted[ref] = (rule, force, waiters)
        return waiters

    def is_pending(self, ref: Hashable) -> bool:
        return ref in self._wanted and ref not in self._in_flight

    def move_to_front(self, ref: Hashable) -> None:
        self.line.remove(ref)
        self.line.appendleft(ref)

    def statistics(self) -> NotifyStatistics:
        pending = len(self.line)
        return NotifyStatistics(pending, len(self._in_flight), dirty=len(self._wanted) - pending)
