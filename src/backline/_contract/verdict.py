"""From what a handler returned or raised to the outcome of its run, retry policy included."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

import attrs

from .._model.errors import ProcessingError, Snooze, ValidationError, WorkerError
from .._model.policies import Retry, leaves
from .._model.result import Err, Ok
from .._model.run import Failure, Outcome, Run
from .._model.states import FAILED, SUCCESS, WAITING, JobErrorCode
from .codec import Convert
from .serde import to_plain
from .validation import shape_of

LONGEST_MESSAGE = 8_192
LONGEST_TRACEBACK = 65_536
_RESULTS = frozenset({Ok, Err})


@attrs.frozen
class Judge:
    retry: Retry
    #: The types of `Err` that are final.
    declared: tuple[type, ...]
    store_result: Convert
    #: Told when the user's `on` or `delay` raises.
    on_broken_policy: Callable[[Exception], None]

    def returned(self, run: Run, value: Any) -> Outcome:
        if type(value) in _RESULTS:
            if isinstance(value, Err):
                return self._refused(run, value.error)
            value = value.value
        if self.store_result is None:
            return run, SUCCESS, value
        try:
            return run, SUCCESS, self.store_result(value)
        except Exception as error:
            details = error.details if isinstance(error, ValidationError) else {}
            details = {**to_plain(details or {}), "result": to_plain(value)}
            message = _text(f"the handler's result does not fit: {_said(error)}", LONGEST_MESSAGE)
            return run, FAILED, Failure(JobErrorCode.VALIDATION_ERROR, message, details, error=error)

    def raised(self, run: Run, error: BaseException) -> Outcome:
        if snoozes := snoozes_in(error):
            return run, WAITING, max(snooze.seconds for snooze in snoozes)
        invalid = isinstance(error, ValidationError)
        failure = Failure(
            JobErrorCode.VALIDATION_ERROR if invalid else JobErrorCode.PROCESSOR_EXCEPTION,
            _text("; ".join(map(_summary, leaves(error))), LONGEST_MESSAGE),
            to_plain(error.details) if isinstance(error, WorkerError) else None,
            _trace(error),
            error=error,
        )
        return self._retried(run, failure, error)

    def timed_out(self, run: Run, where: BaseException | None) -> Outcome:
        """`where` is the `Cancelled` that stopped the handler, which shows what it was waiting for."""
        error = TimeoutError("the run passed its deadline")
        error.__traceback__ = where.__traceback__ if where else None
        failure = Failure(JobErrorCode.TIMEOUT, str(error), traceback=_trace(error), error=error)
        return self._retried(run, failure, error)

    def _refused(self, run: Run, reason: Any) -> Outcome:
        message = _text(_said(reason) or type(reason).__name__, LONGEST_MESSAGE)
        kind = next((kind for kind in self.declared if isinstance(reason, kind)), None)
        if kind is not None:
            name = error_name(type(reason) if type(reason) in self.declared else kind)
            return (
                run,
                FAILED,
                Failure(JobErrorCode.PROCESSOR_ERROR, message, _plain(reason), None, name, None, reason),
            )
        if isinstance(reason, BaseException):
            error, details = reason, reason.details if isinstance(reason, WorkerError) else None
        else:
            details = None if isinstance(reason, str) else reason
            error = ProcessingError(message, details)
        failure = Failure(JobErrorCode.PROCESSOR_ERROR, message, to_plain(details), error=reason)
        return self._retried(run, failure, error)

    def _retried(self, run: Run, failure: Failure, error: BaseException) -> Outcome:
        try:
            return (
                run,
                FAILED,
                attrs.evolve(failure, retry_in=self.retry.delay_after(error, run.tries.attempt)),
            )
        except Exception as broken:
            self.on_broken_policy(broken)
            message = f"{failure.message} (not retried, because its Retry raised {_summary(broken)})"
            return run, FAILED, attrs.evolve(failure, message=_text(message, LONGEST_MESSAGE))


def snoozes_in(error: BaseException) -> list[Snooze]:
    """Empty unless the exception is nothing but `Snooze`."""
    found = leaves(error)
    snoozes = [leaf for leaf in found if isinstance(leaf, Snooze)]
    return snoozes if len(snoozes) == len(found) else []


def error_name(kind: type) -> str:
    return kind.__qualname__


def returned_error(failure: Failure, declared: tuple[type, ...]) -> Any:
    """What the handler put in its `Err`: the value itself, else rebuilt from its type, else plain data."""
    if failure.code is not JobErrorCode.PROCESSOR_ERROR:
        return None
    if failure.error is not None:
        return failure.error
    for kind in declared:
        if error_name(kind) != failure.kind:
            continue
        if _is_plain_exception(kind) and isinstance(failure.details, dict):
            # Its __init__ may take anything, so it is filled in as pickle would.
            error = kind.__new__(kind)  # type: ignore[call-overload]
            vars(error).update(failure.details)
            error.args = tuple(vars(error).pop("args", ()))
            return error
        if shape := shape_of(kind):
            with suppress(ValidationError):
                return shape.load(failure.details)
    return failure.message if failure.details is None else failure.details


def _is_plain_exception(kind: type) -> bool:
    return issubclass(kind, BaseException) and not (attrs.has(kind) or dataclasses.is_dataclass(kind))


def _plain(declared_error: Any) -> Any:
    if _is_plain_exception(type(declared_error)):
        return to_plain({**vars(declared_error), "args": declared_error.args})
    with suppress(ValidationError, TypeError):
        if shape := shape_of(type(declared_error)):
            return shape.dump(declared_error)
    return to_plain(declared_error)


def _said(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _summary(error: BaseException) -> str:
    said = _said(error)
    return f"{type(error).__name__}: {said}" if said else type(error).__name__


def _without_plumbing(frames: TracebackType | None) -> TracebackType | None:
    """Leave out the frames by which Backline reached the user's code, through trio's threads or not."""
    kept: list[TracebackType] = []
    plumbing: list[TracebackType] = []
    while frames is not None:
        package = str(frames.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package == "backline" or (plumbing and package in ("trio", "outcome")):
            plumbing.append(frames)
        else:
            plumbing.clear()
            kept.append(frames)
        frames = frames.tb_next
    # Frames that lead to no user code show where the error arose.
    for entry in reversed(kept + plumbing if kept else plumbing[-1:]):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames


def _trace(error: BaseException) -> str:
    frames = _without_plumbing(error.__traceback__)
    lines = traceback.TracebackException(type(error), error, frames, max_group_width=100).format()
    return _text("".join(lines), LONGEST_TRACEBACK)


def _text(text: str, limit: int) -> str:
    """Bounded, and free of the lone surrogates that no log or terminal can take."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
