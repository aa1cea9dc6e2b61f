"""The one Lua script, joined from the files in lua/."""

from __future__ import annotations

from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

#: The script takes no further call once it has handled this many runs, and no call takes more.
MOST_RUNS = 5000
#: The same for the bytes of payloads and results.
MOST_BYTES = 32 * 2**20

# Each file uses the local names of those before it.
_SHARED = ("layout", "commands", "records", "lines", "keys", "graph", "ledger", "producers", "workers")
_OCCASIONAL = ("control", "reading", "upkeep")


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(*, when_full: bool = False) -> Script:
    """With a `#!lua` line, a server that cannot take writes refuses the script before it starts."""
    source = "\n".join(
        [
            "#!lua flags=allow-oom" if when_full else "#!lua",
            f"local MOST_RUNS, MOST_BYTES = {MOST_RUNS}, {MOST_BYTES}",
            *map(_read, _SHARED),
            *map(_read, _OCCASIONAL),
            _read("exchange"),
        ]
    ).encode()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest().encode())


def _read(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")
