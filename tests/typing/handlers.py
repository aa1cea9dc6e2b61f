"""What the decorator makes of each shape of handler. Checked by mypy and pyright, never run.

A line that must be an error carries an ignore, and both checkers report an ignore that is not needed.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from collections.abc import Sequence
from typing import Any, assert_type

import attrs

import backline
from backline import Batch, CallNext, Context, Err, JobSpec, NoPayload, Ok, Processor, Result, processor


@attrs.frozen
class Mail:
    to: str


@attrs.frozen
class Forbidden:
    user: str


@attrs.frozen
class App:
    sender: str


@backline.middleware(errors=Forbidden)
async def authenticate(ctx: Context[App], call_next: CallNext) -> Any:
    assert_type(ctx.app, App)
    return await call_next({"user": "7"}, input=ctx.input)


authed = processor.use(authenticate, backline.pipe(authenticate)).errors(Forbidden)


@processor
async def plain(mail: Mail) -> int:
    return 1


@processor(concurrency=2)
def threaded(mail: Mail, ctx: Context) -> str:
    assert_type(ctx.app, Any)
    return ""


@authed
async def wrapped(mail: Mail, *, ctx: Context[App]) -> Result[int, Forbidden]:
    return Ok(1)


@authed.task(timeout=1)
def wrapped_in_thread(mail: Mail) -> Result[int, str]:
    return Ok(1)


@authed.queue("mail", concurrency=2)
async def value_or_err(mail: Mail) -> int | Err[Forbidden]:
    return 1


@processor
async def optional(mail: Mail | None) -> int | None:
    return None


@processor
async def context_first(ctx: Context, mail: Mail) -> list[int]:
    return []


@processor.cron("@daily", timezone="Europe/Berlin")
async def bare() -> None: ...


@processor
async def context_only(ctx: Context[App]) -> Result[str, str]:
    return Ok("")


@processor
async def loose(data: dict[str, Any]) -> dict[str, Any]:
    return data


@processor(batch=Batch(10))
async def batched(mails: list[Mail]) -> list[int]:
    return []


@processor.queue("bulk", batch=Batch(10))
def batched_results(mails: Sequence[Mail], ctx: Context) -> list[Result[int, str]]:
    return []


@processor(batch=Batch(10))
async def batched_silently(mails: list[Mail]) -> None: ...


def undecorated(number: int) -> str:
    return ""


assert_type(plain, Processor[Mail, int])
assert_type(threaded, Processor[Mail, str])
assert_type(wrapped, Processor[Mail, int])
assert_type(wrapped_in_thread, Processor[Mail, int])
assert_type(value_or_err, Processor[Mail, int])
assert_type(optional, Processor[Mail | None, int | None])
assert_type(context_first, Processor[Mail, list[int]])
assert_type(bare, Processor[NoPayload, None])
assert_type(context_only, Processor[NoPayload, str])
assert_type(loose, Processor[dict[str, Any], dict[str, Any]])
assert_type(batched, Processor[Mail, int])
assert_type(batched_results, Processor[Mail, int])
assert_type(batched_silently, Processor[Mail, None])
assert_type(processor(undecorated, concurrency=2), Processor[int, str])
assert_type(plain.with_options(concurrency=5), Processor[Mail, int])
assert_type(plain.job(Mail("a"), priority=1), JobSpec[int])
assert_type(bare.job(), JobSpec[None])

backline.Router({"mail": backline.Router([plain, threaded]), "bare": bare, "more": {"loose": loose}})

processor(concurency=2)  # type: ignore[call-overload]
processor(concurrency="2")  # type: ignore[call-overload]
processor.use(undecorated)  # type: ignore[arg-type]
plain.job("a")  # type: ignore[arg-type]
plain.job()  # type: ignore[call-arg]
backline.Router([undecorated])  # type: ignore[list-item]
