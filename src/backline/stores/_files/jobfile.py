"""A job's file: its name, its folder and its text.

The text shows the whole job, for people and their scripts. The store reads only the `Bodies` back.
"""

from __future__ import annotations

import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

import msgspec

from ..._model.run import Run
from ..._model.states import CANCELLED, FAILED, PENDING, RUNNING, SUCCESS, WAITING
from .._parts import dump_failure, dump_progress, dump_terms

FOLDER_OF = {
    PENDING: "pending",
    WAITING: "pending",
    RUNNING: "processing",
    SUCCESS: "completed",
    FAILED: "failed",
    CANCELLED: "cancelled",
}
LONGEST_SLUG = 64
DOT_BEFORE_HASH = slice(-38, -37)
#: Raised for text that is not the JSON which was asked for.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)

_LAST_MOMENT = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
# How deep a parser can go depends on its caller's stack, so a body must leave this many levels to spare.
_SPARE_LEVELS = 200
_UNSAFE = re.compile(r"^-|[^A-Za-z0-9_-]")
# The hook is for subclasses of str and float, which the journal takes and msgspec does not.
_to_json = msgspec.json.Encoder(enc_hook=lambda value: json.loads(json.dumps(value))).encode
_parse_anything = msgspec.json.Decoder(msgspec.Raw).decode

looks_like_ours = re.compile(r"[\w-]+\.[0-9a-f]{32}\.json").fullmatch

Body: TypeAlias = bytes | None


class Damaged(bytes):
    """Stands for a payload whose file could not be read. It is all that the file held."""

    __slots__ = ()


class Bodies(NamedTuple):
    #: The payload of each run, oldest first.
    payloads: Sequence[Body]
    result: Body

    def payload_of(self, run: Run) -> Body:
        """A run that is newer than the file has inherited the last payload."""
        return self.payloads[min(run.tries.number, len(self.payloads)) - 1]


def slug(text: str) -> str:
    return _UNSAFE.sub("_", text[:LONGEST_SLUG])


def name_of(job_id: str) -> str:
    """The hash tells apart ids that differ only in case, in unsafe characters or past the slug's end."""
    digest = hashlib.blake2b(job_id.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    return f"{slug(job_id)}.{digest}.json"


def text_of(content: bytes) -> str:
    return content.decode(json.detect_encoding(content))


# Writing


def render(runs: Sequence[Run]) -> bytes:
    """The file of the job with these runs, one field a line."""
    *earlier, latest = runs
    fields = {
        "job_id": latest.job_id,
        "processor": latest.processor,
        **_describe(latest),
        **dump_terms(latest.terms),
        **_body("data", latest.data),
    }
    if latest.state is SUCCESS:
        fields |= _body("result", latest.result)
    if earlier:
        fields["earlier_runs"] = [
            _describe(run) | ({} if run.data == latest.data else _body("data", run.data)) for run in earlier
        ]
    lines = [b'  "%b": %b' % (name.encode(), _encode(value)) for name, value in fields.items()]
    return b"{\n%b\n}\n" % b",\n".join(lines)


def _describe(run: Run) -> dict[str, Any]:
    """A claim changes none of this, so that it only has to move the file."""
    ended = run.finished_at is not None
    fields = {
        "state": run.state if ended else None,
        "run": run.tries.number,
        "attempt": run.tries.attempt,
        "created_at": _moment(run.created_at),
        "run_at": _moment(run.run_at),
        "started_at": _moment(run.started_at) if ended else None,
        "finished_at": _moment(run.finished_at),
        "progress": run.progress and dump_progress(run.progress),
        "error": run.failure and dump_failure(run.failure),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _moment(moment: float | None) -> datetime | None:
    return None if moment is None else datetime.fromtimestamp(min(max(moment, 0), _LAST_MOMENT), UTC)


def _body(field: str, body: Body) -> dict[str, Any]:
    if isinstance(body, Damaged) and field == "data":
        return {"damaged_base64": b64encode(body).decode()}
    if body is not None and _can_be_embedded(body):
        return {field: msgspec.Raw(body)}
    return {f"{field}_base64": None if body is None else b64encode(body).decode()}


def _can_be_embedded(body: bytes) -> bool:
    """Whether it is JSON that would be read back byte for byte."""
    try:
        if len(body) > _SPARE_LEVELS:
            _parse_anything(b"[" * _SPARE_LEVELS + body + b"]" * _SPARE_LEVELS)
        _parse_anything(body.decode())
    except UNREADABLE:
        return False
    return not (body[:1].isspace() or body[-1:].isspace())


def _encode(value: Any) -> bytes:
    try:
        return _to_json(value)
    except (UnicodeEncodeError, TypeError):
        return _to_json(_without_surrogates(value))


def _without_surrogates(value: Any) -> Any:
    """Most JSON readers refuse a lone surrogate, even an escaped one. The journal has the exact text."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(str(key)): _without_surrogates(item) for key, item in value.items()}
    return list(map(_without_surrogates, value)) if isinstance(value, list | tuple) else value


# Reading


class _RunText(msgspec.Struct):
    run: int
    data: msgspec.Raw = msgspec.Raw()
    data_base64: bytes | msgspec.UnsetType | None = msgspec.UNSET
    damaged_base64: bytes | None = None

    def payload(self, otherwise: Body) -> Body:
        if self.damaged_base64 is not None:
            return Damaged(self.damaged_base64)
        if self.data:
            return bytes(self.data)
        return otherwise if self.data_base64 is msgspec.UNSET else self.data_base64


class _JobText(_RunText):
    result: msgspec.Raw = msgspec.Raw()
    result_base64: bytes | None = None
    earlier_runs: tuple[_RunText, ...] = ()


_parse_job = msgspec.json.Decoder(_JobText).decode


def bodies_in(content: bytes) -> Bodies:
    try:
        job = _parse_job(text_of(content))
    except UNREADABLE:
        return Bodies([Damaged(content)], content)
    latest = job.payload(otherwise=Damaged(content))
    payloads = [*(run.payload(otherwise=latest) for run in job.earlier_runs), latest]
    return Bodies(payloads, bytes(job.result) or job.result_base64)
