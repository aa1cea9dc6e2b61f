"""Adding jobs: ids, payload checks, parents and backpressure."""

from __future__ import annotations

import graphlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from time import perf_counter
from types import MappingProxyType
from typing import Any

import attrs
import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._concurrency import Budget
from .._contract.processor import JobSpec
from .._model import options as check
from .._model.errors import QueueClosedError, QueueFullError, ValidationError
from .._model.run import DEFAULT_TERMS, Run, Terms
from .._model.states import FAILED
from ..events import Added
from ..stores import MemoryStore
from ..stores.port import Store
from .deadlock import enclosing_slot
from .directory import Route
from .instruments import Instruments
from .job import DuplicateJob, Job
from .terms import parents_in, terms_from
from .tracker import Tracker

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


def new_member_id() -> str:
    """The time, so that a store's new ids sit together in its index, and 46 random bits."""
    number = int(time.time()) * 36**9 + int.from_bytes(os.urandom(8)) % 36**9
    return "".join(_DIGITS[number // 36**place % 36] for place in reversed(range(15)))


class Intake:
    def __init__(self, tracker: Tracker, instruments: Instruments | None) -> None:
        self._tracker = tracker
        self._dispatcher = tracker.dispatcher
        self._link = tracker.link
        self._route = tracker.directory.route
        self._instruments = instruments
        self._budget = Budget()
        self.new_id = map(f"{self._dispatcher.lease.worker}-%x".__mod__, count(1)).__next__
        self._turnstiles: dict[str, trio.StrictFIFOLock] = {}

    async def add(self, target: object, data: Any, options: Mapping[str, Any], wait: bool) -> Job[Any]:
        route = self._route(target)
        if options or self._instruments:
            terms = await self.terms(route, options)
            job_id = check.text("job_id", options["job_id"]) if terms.named else self.new_id()
        else:
            terms, job_id = DEFAULT_TERMS, self.new_id()
        run = Run(job_id, route.name, route.stored(data), terms)
        duplicates = await self.submit([run], route.limits, wait)
        return DuplicateJob(self._tracker, duplicates[0]) if duplicates else Job(self._tracker, run)

    async def add_many(
        self, target: object, items: Iterable[Any], options: Mapping[str, Any], wait: bool
    ) -> list[Job[Any]]:
        route = self._route(target)
        if options.get("job_id") is not None:
            raise TypeError("add_many cannot give one job_id to many jobs; use add_all with an id for each")
        terms, name, stored, new_id = await self.terms(route, options), route.name, route.stored, self.new_id
        runs: list[Run] = []
        try:
            for data in items_of(items):
                runs.append(Run(new_id(), name, stored(data), terms))
        except ValidationError as error:
            raise _of_item(len(runs), error) from None
        return self._handles(runs, await self.submit(runs, route.limits, wait))

    async def add_all(self, specs: Iterable[JobSpec[Any]], wait: bool) -> list[Job[Any]]:
        runs: list[Run] = []
        limits: dict[str, int] = {}
        for spec in items_of(specs):
            check.instance("a job of add_all", spec, JobSpec, "make each with processor.job(data, ...)")
            route = self._route(spec.processor)
            terms = await self.terms(route, spec.options)
            job_id = check.text("job_id", spec.options["job_id"]) if terms.named else self.new_id()
            try:
                runs.append(Run(job_id, route.name, route.stored(spec.data), terms))
            except ValidationError as error:
                raise _of_item(len(runs), error) from None
            limits.update(route.limits)
        order = _parents_first(runs)
        duplicates = await self.submit([runs[index] for index in order], limits, wait)
        return self._handles(runs, {order[place]: run for place, run in duplicates.items()})

    def _handles(self, runs: list[Run], duplicates: Mapping[int, Run]) -> list[Job[Any]]:
        jobs: list[Job[Any]] = list(map(partial(Job, self._tracker), runs))
        for index, known in duplicates.items():
            jobs[index] = DuplicateJob(self._tracker, known)
        return jobs

    async def terms(self, route: Route, options: Mapping[str, Any]) -> Terms:
        after = (
            tuple([await self._parent_id(parent) for parent in parents_in(options)])
            if "after" in options
            else ()
        )
        return self.stamped(route, terms_from(options, after) if options else DEFAULT_TERMS)

    def stamped(self, route: Route, terms: Terms) -> Terms:
        if self._instruments is None:
            return terms
        headers = self._instruments.stamp(route.name, terms.headers)
        return terms if headers is terms.headers else attrs.evolve(terms, headers=MappingProxyType(headers))

    async def _parent_id(self, parent: Any) -> str:
        if (
            (live := self._tracker.live(parent))
            and live.finished_at
            and isinstance(self._link.store, MemoryStore)
        ):
            self._link.store.restore(live)
        return await self._tracker.resolve(parent)

    @trio.lowlevel.enable_ki_protection
    async def submit(self, runs: Sequence[Run], limits: Mapping[str, int], wait: bool) -> Mapping[int, Run]:
        """Store the runs, and return the duplicates among them. `Cancelled` means that none was stored."""
        if wait is not False and (limits or wait is not True):
            return await self._submit_when_room(runs, limits, wait)
        link = self._link
        if not link.inline:
            return await link.call(Store.add, runs, limits, then=partial(self.added, runs))
        await checkpoint_if_cancelled()
        if link.closed:
            raise QueueClosedError
        duplicates = link.store.add(runs, limits)
        if Added in self._dispatcher.bus.wanted or len(runs) != 1 or runs[0].state is FAILED:
            self.added(runs, duplicates)
        if perf_counter() > self._budget.until:
            await self._budget.renew()
        return duplicates

    def added(self, runs: Sequence[Run], duplicates: Mapping[int, Run]) -> None:
        reporter, wanted = self._dispatcher.reporter, Added in self._dispatcher.bus.wanted
        for index, run in enumerate(runs):
            if (wanted or run.state is FAILED) and index not in duplicates:
                reporter.tell(Added, run)
                if run.state is FAILED:
                    reporter.ended(run)

    async def _submit_when_room(
        self, runs: Sequence[Run], limits: Mapping[str, int], wait: bool
    ) -> Mapping[int, Run]:
        check.flag("wait", wait)
        try:
            return await self.submit(runs, limits, False)
        except QueueFullError as error:
            full = error.details["processor"]
        # Only its own slots can make room for a processor, so its handlers must not wait for them.
        if (slot := enclosing_slot(self._dispatcher)) and slot.lane.name in limits:
            return await self.submit(runs, {k: v for k, v in limits.items() if k != slot.lane.name}, True)
        # One adder at a time tries again, so a freed place does not wake them all.
        async with self._turnstiles.setdefault(full, trio.StrictFIFOLock()):
            while True:
                seen = self._dispatcher.changed.count
                try:
                    return await self.submit(runs, limits, False)
                except QueueFullError:
                    await self._dispatcher.changed.wait(seen)


def items_of(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(
            check.complaint("items", items, "give a list or another iterable with one item for each job")
        )
    return items


def _of_item(index: int, error: ValidationError) -> ValidationError:
    details = {**error.details, "item": index} if isinstance(error.details, dict) else error.details
    return ValidationError(f"item {index}: {error.message}; nothing was added", details)


def _parents_first(runs: list[Run]) -> Sequence[int]:
    """The runs' indexes in their given order, but for moving each after its parents among them."""
    places = {run.job_id: index for index, run in reversed(list(enumerate(runs)))}
    parents = {
        index: [places[parent] for parent in run.terms.after if parent in places]
        for index, run in enumerate(runs)
        if run.terms.after
    }
    if all(parent < index for index, group in parents.items() for parent in group):
        return range(len(runs))
    try:
        dependents = [
            index for index in graphlib.TopologicalSorter(parents).static_order() if index in parents
        ]
    except graphlib.CycleError as error:
        cycle = [repr(runs[index].job_id) for index in error.args[1]]
        shown = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:10], "...", cycle[-1]])
        raise ValueError(f"after= forms a cycle, {shown}; remove one of these dependencies") from None
    return [*(index for index in range(len(runs)) if index not in parents), *dependents]
