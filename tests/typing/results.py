"""The Result helpers keep both types. Checked by mypy and pyright, never run."""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from typing import assert_type

from backline import Err, Ok, Result, result


def halve(number: int) -> Result[float, bytes]:
    return Ok(number / 2)


def show(number: int) -> str:
    return str(number)


def size(text: str) -> int:
    return len(text)


async def fetch() -> int:
    return 1


def methods(outcome: Result[int, str]) -> None:
    assert_type(outcome.map(show), Result[str, str])
    assert_type(outcome.map_error(size), Result[int, int])
    assert_type(outcome.flat_map(halve), Ok[float] | Err[bytes] | Err[str])
    assert_type(outcome.unwrap(), int)
    assert_type(outcome.unwrap_or(None), int | None)
    assert_type(outcome.unwrap_or_else(size), int)
    assert_type(outcome.fold(show, size), str | int)
    outcome.map(size)  # type: ignore[arg-type]


async def functions(outcome: Result[int, str]) -> None:
    assert_type(result.map(outcome, show), Result[str, str])
    assert_type(result.flat_map(outcome, halve), Result[float, str | bytes])
    assert_type(result.unwrap(outcome), int)
    assert_type(result.try_catch(lambda: size("")), Result[int, Exception])
    assert_type(await result.try_catch_async(fetch, repr), Result[int, str])


def guards(outcome: Result[int, str]) -> None:
    if result.is_ok(outcome):
        assert_type(outcome.value, int)
    else:
        assert_type(outcome.error, str)


def patterns(outcome: Result[int, str]) -> None:
    match outcome:
        case Ok(value):
            assert_type(value, int)
        case Err(error):
            assert_type(error, str)
