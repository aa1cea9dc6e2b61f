"""What every form does, and the forms of types that have no structure to look into."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ..problems import MAX_DEPTH, Misfit, TooDeep

Schema = dict[str, Any]
# Gives the schema of a part, or a reference to it.
Describe = Callable[["Form"], Schema]


class Form(ABC):
    name: str
    # What a value of this type is an instance of, and what else `read` might turn into one.
    native: tuple[type, ...] = ()
    plain: tuple[type, ...] = ()
    # Classes whose direct instances `read` returns without looking further.
    by_reference: frozenset[type] = frozenset()
    # Whether a schema document defines it once, under its name.
    named = False

    @abstractmethod
    def read(self, value: Any, stored: bool) -> Any:
        """A value of this type from one, or from plain data. `stored` data may have unknown fields."""

    @abstractmethod
    def dump(self, value: Any) -> Any:
        """Plain data from a value that is of this type throughout."""

    @abstractmethod
    def schema(self, describe: Describe) -> Schema:
        """The JSON Schema (draft 7) of what `dump` gives. TypeError if there is no such thing."""

    @property
    def core(self) -> Form:
        """The form itself, without any wrapper."""
        return self


class _Anything(Form):
    name = "Any"
    native = (object,)

    def read(self, value: Any, stored: bool) -> Any:
        return value

    def dump(self, value: Any) -> Any:
        return value

    def schema(self, describe: Describe) -> Schema:
        return {}


ANYTHING = _Anything()


class Opaque(Form):
    """A type that can be passed within a process but not stored, such as a socket."""

    def __init__(self, name: str, cls: type = object, flaw: str | None = None) -> None:
        self.name = name
        self.native = (cls,)
        self.by_reference = frozenset({cls})
        self._flaw = flaw or (
            f"{name} has no JSON form; use an attrs class, a dataclass or plain data, or the memory store"
        )

    def read(self, value: Any, stored: bool) -> Any:
        if stored:
            raise Misfit.here(self._flaw)
        if not isinstance(value, self.native):
            raise Misfit.expected(self.name, value)
        return value

    def dump(self, value: Any) -> Any:
        raise Misfit.here(self._flaw)

    def schema(self, describe: Describe) -> Schema:
        raise TypeError(self._flaw)


class _Walk(threading.local):
    """The state of this thread's walk. It cannot be an argument: cattrs passes its hooks only the value."""

    def __init__(self) -> None:
        self.depth = 0
        self.seen: dict[tuple[int, int, bool | None], tuple[Any, Any, Misfit | None]] = {}


_walk = _Walk()


class Guard(Form):
    """Bounds the walk of a type that is recursive, or whose unions must try several members.

    It counts levels, and remembers each part's outcome until the walk ends, so that no part is
    converted twice by one form however many unions above it try again. It also stands in for a form
    that is still being built.
    """

    inner: Form

    def __init__(self, name: str) -> None:
        self.name = name

    def around(self, inner: Form, levels: int) -> Guard:
        self.inner, self._levels = inner, levels
        self.native, self.plain, self.by_reference = inner.native, inner.plain, inner.by_reference
        return self

    @property
    def core(self) -> Form:
        return self.inner.core

    def read(self, value: Any, stored: bool | None) -> Any:
        """With `stored` None, this dumps."""
        walk = _walk
        key = (id(self), id(value), stored)
        if (known := walk.seen.get(key)) is None:
            outer = walk.depth
            if outer + self._levels > MAX_DEPTH and isinstance(value, self.native + self.plain):
                raise TooDeep
            walk.depth = outer + self._levels
            try:
                # The value is kept so that its id is not used again.
                result = self.inner.dump(value) if stored is None else self.inner.read(value, stored)
                known = (value, result, None)
            except Misfit as misfit:
                known = (value, None, misfit.with_traceback(None))
            finally:
                walk.depth = outer
                if not outer:
                    walk.seen.clear()
            if outer:
                walk.seen[key] = known
        if known[2] is not None:
            raise Misfit(*known[2].problems)
        return known[1]

    def dump(self, value: Any) -> Any:
        return self.read(value, None)

    def schema(self, describe: Describe) -> Schema:
        return describe(self.inner)
