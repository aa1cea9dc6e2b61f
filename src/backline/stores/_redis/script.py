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

# Each file uses the local names of those before it. Redis defines every function anew at each call, and
# Lua then searches the enclosing function's locals for each name that one uses. Nesting keeps those
# searches short, and what few calls need is defined only on demand.
_OUTLINE = """\
#!lua{flags}
local MOST_RUNS, MOST_BYTES = {most_runs}, {most_bytes}
{layout}
return (function()
{commands}{records}
return (function()
{lines}{ledger}
setmetatable(ties, {{__index = function(_, name)
setmetatable(ties, nil)
{keys}{graph}{cascade}{admission}
return ties[name]
end}})
{producers}{workers}
local function define_the_rest()
{control}{reading}{claims}{upkeep}
end
{exchange}
end)() end)()
"""


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(*, when_full: bool = False) -> Script:
    """With a `#!lua` line, a server that cannot take writes refuses the script before it starts."""
    parts = [file for file in (files(__package__) / "lua").iterdir() if file.name.endswith(".lua")]
    source = _OUTLINE.format(
        flags=" flags=allow-oom" if when_full else "",
        most_runs=MOST_RUNS,
        most_bytes=MOST_BYTES,
        **{file.name.removesuffix(".lua"): file.read_text(encoding="utf-8") for file in parts},
    ).encode()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest().encode())
