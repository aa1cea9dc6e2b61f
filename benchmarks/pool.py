"""The peer for everything in memory: the worker pool that a trio programmer would write by hand."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter
from typing import Any

import trio

WORKERS = 10
CHANNEL_SIZE = 1_000

Handler = Callable[[Any], Awaitable[Any]]


def payload(i: int) -> dict[str, Any]:
    return {"i": i, "to": "user@example.com", "ok": True}


async def bare_handler(job: Any) -> Any:
    return 1


async def run_pool(handler: Handler, jobs: Iterable[Any]) -> list[Any]:
    results = []
    send, receive = trio.open_memory_channel[Any](CHANNEL_SIZE)

    async def work() -> None:
        async for job in receive:
            results.append(await handler(job))

    async with trio.open_nursery() as nursery:
        for _ in range(WORKERS):
            nursery.start_soon(work)
        with send:
            for job in jobs:
                await send.send(job)
    return results


async def rate(jobs: int = 50_000, handler: Handler = bare_handler) -> float:
    """Jobs a second, from the first send to the last result. The payloads are built beforehand."""
    payloads = [payload(i) for i in range(jobs)]
    began = perf_counter()
    results = await run_pool(handler, payloads)
    elapsed = perf_counter() - began
    assert len(results) == jobs
    return jobs / elapsed
