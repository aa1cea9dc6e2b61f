"""Five million jobs leave the process's size level: `pytest -s tests/soak/memory.py`.

An hour of virtual time passes after each round, because jobs with a chosen id are kept for a day.
"""

import gc
import logging
import os
import subprocess
import sys
import time

import pytest
import trio

import backline
from backline import events

ROUNDS = 100
JOBS_IN_A_ROUND = 50_000
#: By then every outcome's shelf is full, and the first chosen ids have been forgotten.
WARM_AFTER = 50


@backline.processor(concurrency=10)
async def plain(data):
    return data


@backline.processor(concurrency=10, timeout=60)
async def step(data, ctx):
    ctx.update_progress(50)
    await trio.lowlevel.checkpoint()


@backline.processor(concurrency=10, retry=backline.Retry(2))
async def failing(data):
    if data % 10 == 0:
        raise OSError("as always")
    return backline.Err("as always")


@backline.processor(batch=backline.Batch(50, max_wait=1))
async def batched(items):
    pass


async def one_round(queue, hour):
    for number in range(15_000):
        await queue.add(plain, {"number": number})
    await queue.add_many(plain, range(15_000))
    await queue.add_many(batched, range(2_000))
    await queue.add_many(failing, range(500))
    async with queue.map(plain, range(12_000), ordered=hour % 2 == 0) as results:
        assert sum([result async for result in results]) == sum(range(12_000))
    for number in range(500):
        name = f"{hour}/{number}"
        for part in "abc":
            await queue.add(plain, number, job_id=name + part, priority=number % 3)
            await queue.add(plain, number, coalesce_key=name + part, delay=number % 2)
        parent = await queue.add(step, number)
        child = await queue.add(step, number, after=[parent])
        unwanted = await queue.add(plain, number, delay=10**9)
        await queue.add(plain, number, after=[unwanted, child])
        await unwanted.cancel()
        await (await queue.add(plain, number)).result()
    await queue.drain()


def size():
    """Resident kilobytes, and the blocks that Python has allocated, which show a far smaller leak."""
    gc.collect()
    resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    return int(resident), sys.getallocatedblocks()


@pytest.mark.timeout(1800)
async def test_the_size_of_the_process_levels_off(autojump_clock):
    # pytest would keep every record of a logger that it knows.
    logger, sizes, began = logging.Logger("soak", logging.CRITICAL), {}, time.monotonic()
    processors, listeners = [plain, step, failing, batched], {events.Failed: lambda event: None}
    async with backline.open_queue(processors, logger=logger, listeners=listeners) as queue:
        for hour in range(1, ROUNDS + 1):
            await one_round(queue, hour)
            await trio.sleep(3600)
            if hour % 10 == 0:
                sizes[hour] = size()
        counts = (await queue.counts()).values()

    print(f"\nmemory: {time.monotonic() - began:.0f} s")
    for hour, (resident, blocks) in sizes.items():
        print(f"{hour * JOBS_IN_A_ROUND:>11,} jobs {resident / 1024:6.1f} MiB {blocks:>11,} blocks")
    assert sum(count.success + count.failed + count.cancelled for count in counts) == ROUNDS * JOBS_IN_A_ROUND
    (warm_resident, warm_blocks), (resident, blocks) = sizes[WARM_AFTER], sizes[ROUNDS]
    assert resident < warm_resident * 1.05
    assert blocks < warm_blocks * 1.005
