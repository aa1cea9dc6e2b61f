"""Jobs ended a second, from the differences between readings of the counts.

A store keeps no history, so this one begins with the first reading. What ended between two readings is
spread evenly over the time between them.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from .._model.states import Counts

BARS = 60
# Seconds a bar. The chart takes the finest that holds all that it knows.
_STEPS = (1, 2, 5, 15)
_KEPT_SECONDS = BARS * _STEPS[-1]
# Readings closer than this would give wild rates, and a history without bound.
_SHORTEST_SPAN = 0.5
_RECENT_SECONDS = 10


class _Span(NamedTuple):
    start: float
    end: float
    success: int
    failed: int


@attrs.define
class Bar:
    """Rates in jobs a second, over the seconds of its step that were observed."""

    seconds: float = 0.0
    success: float = 0.0
    failed: float = 0.0

    def absorb(self, span: _Span, start: float, end: float) -> None:
        if (overlap := min(end, span.end) - max(start, span.start)) > 0:
            self.seconds += overlap
            weight, length = overlap / self.seconds, span.end - span.start
            self.success += (span.success / length - self.success) * weight
            self.failed += (span.failed / length - self.failed) * weight

    @property
    def total(self) -> float:
        return self.success + self.failed


@attrs.frozen
class Chart:
    bars: list[Bar]
    seconds: int
    #: The rate at the top of the axis.
    top: float
    recent: Bar


class Throughput:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spans: deque[_Span] = deque()
        self._read_at = -math.inf
        self._counts: Mapping[str, Counts] = {}

    def chart(self, now: float, counts: Mapping[str, Counts]) -> Chart:
        """Take in a reading, and draw all that is known."""
        with self._lock:
            if now < self._read_at - _RECENT_SECONDS:
                # Too far back for a reading that another overtook: the store's clock was set.
                self._spans.clear()
                self._read_at = -math.inf
            if now - self._read_at >= _SHORTEST_SPAN:
                self._record(now, counts)
            return _draw(self._spans, self._read_at)

    def _record(self, now: float, counts: Mapping[str, Counts]) -> None:
        if now - self._read_at < _KEPT_SECONDS:
            pairs = [(self._counts.get(name, Counts()), new) for name, new in counts.items()]
            # A retry by hand lowers the count of failed jobs.
            success = sum(max(0, new.success - old.success) for old, new in pairs)
            failed = sum(max(0, new.failed - old.failed) for old, new in pairs)
            self._spans.append(_Span(self._read_at, now, success, failed))
        self._read_at, self._counts = now, counts
        while self._spans and self._spans[0].end < now - _KEPT_SECONDS:
            self._spans.popleft()


def _draw(spans: deque[_Span], now: float) -> Chart:
    known = now - spans[0].start if spans else 0
    step = next((step for step in _STEPS if step * BARS >= known), _STEPS[-1])
    # Bars start at whole steps, so that each keeps its height as it moves left.
    first = math.ceil(now / step) - BARS
    bars, recent = [Bar() for _ in range(BARS)], Bar()
    for span in spans:
        for index in range(max(first, int(span.start // step)), math.ceil(span.end / step)):
            bars[index - first].absorb(span, index * step, (index + 1) * step)
        recent.absorb(span, now - _RECENT_SECONDS, now)
    return Chart(bars, step * BARS, _round_up(max(bar.total for bar in bars)), recent)


def _round_up(rate: float) -> float:
    unit = 10.0 ** math.floor(math.log10(max(rate, 1)))
    return next((unit * factor for factor in (1, 2, 3, 4, 6, 8) if unit * factor >= rate), unit * 10)
