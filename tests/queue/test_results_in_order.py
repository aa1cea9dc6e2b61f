"""Awaiting jobs in the order of their adding, which a blocking store answers several at a time."""

import pytest

import backline
from backline import JobFailedError, JobNotFoundError, open_queue
from tests.queue.tools import ONCE, echo


async def test_each_job_gets_its_own_outcome_even_after_a_retry(store):
    broken = set(range(0, 300, 7))

    @backline.processor(concurrency=5, retry=ONCE)
    async def square(number):
        return backline.Err("broken") if number in broken else number**2

    async with open_queue([square], store=store) as queue:
        jobs = await queue.add_many(square, range(300))
        await queue.drain()
        for number, job in enumerate(jobs):
            if number in broken:
                with pytest.raises(JobFailedError):
                    await job.result()
                broken.remove(number)
                await queue.retry(job)
            assert await job.result() == number**2


async def test_a_purged_job_is_not_answered_from_an_earlier_read(store_url):
    async with open_queue([echo], store=store_url) as queue:
        jobs = await queue.add_many(echo, range(5))
        await queue.drain()
        assert [await job.result() for job in jobs[:2]] == [0, 1]
        await queue.purge()
        with pytest.raises(JobNotFoundError):
            await jobs[2].result()
