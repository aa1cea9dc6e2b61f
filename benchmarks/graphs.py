"""Jobs that wait for one another, beside plain jobs that are added the same way."""

from __future__ import annotations

from time import perf_counter

import backline
from benchmarks.jobs import variant
from benchmarks.pool import payload
from benchmarks.stores import fresh_store


def parents(shape: str, index: int, jobs: int) -> list[str]:
    if shape == "fan-in":
        return [f"j{parent}" for parent in range(index)] if index == jobs - 1 else []
    if shape in ("chain", "fan-out") and index:
        return [f"j{index - 1}" if shape == "chain" else "j0"]
    return []


async def rate(store: str, shape: str, jobs: int) -> float:
    """A chain runs one job at a time, each after the last one's commit. So does its peer, "serial"."""
    work, _ = variant("")
    specs = [work.job(payload(i), job_id=f"j{i}", after=parents(shape, i, jobs)) for i in range(jobs)]
    with fresh_store(store) as url:
        async with backline.open_queue([work], store=url) as queue:
            began = perf_counter()
            if shape == "serial":
                for spec in specs:
                    await (await queue.add(work, spec.data, **spec.options)).wait()
            else:
                await queue.add_all(specs)
            await queue.drain()
            elapsed = perf_counter() - began
            assert (await queue.counts())["work"].success == jobs
    return jobs / elapsed
