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
    # Those among them that `dump` returns as they are, too.
    verbatim: frozenset[type] = frozenset()
    # For a type with a name of its own, what tells it from others of that name. A schema defines it once.
    identity: object = None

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

    def __init__(self, name: str, cls: type = object) -> None:
        self.name = name
        self.native = (cls,)
        self.by_reference = frozenset({cls})
        self._flaw = (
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


class Unknown(Opaque):
    """An annotation that cannot be evaluated. Objects pass, but plain data cannot be turned into it."""

    def __init__(self, text: str, reason: str) -> None:
        super().__init__(text)
        self._flaw = (
            f"the annotation {text!r} cannot be resolved ({reason}); "
            "define or import it at module level, outside `if TYPE_CHECKING`"
        )

    def read(self, value: Any, stored: bool) -> Any:
        return super().read(value, stored or type(value) in (dict, list, str))


class Wrapper(Form):
    """Stands for another form. By itself it is a type alias, which a schema can refer to by name."""

    def __init__(self, name: str, inner: Form) -> None:
        self.name = name
        self.wrap(inner)

    def wrap(self, inner: Form) -> None:
        self.inner = inner
        self.native, self.plain = inner.native, inner.plain
        self.by_reference, self.verbatim = inner.by_reference, inner.verbatim

    @property
    def core(self) -> Form:
        return self.inner.core

    def read(self, value: Any, stored: bool) -> Any:
        return self.inner.read(value, stored)

    def dump(self, value: Any) -> Any:
        return self.inner.dump(value)

    def schema(self, describe: Describe) -> Schema:
        return describe(self.inner)


class Rehearsed(Wrapper):
    """For a type whose constructors run code. The worker will run it again, which must change nothing."""

    def dump(self, value: Any) -> Any:
        plain = self.inner.dump(value)
        back = self.inner.read(plain, True)
        # Either test alone is too strict: some classes compare by identity, and sets dump in any order.
        if (again := self.inner.dump(back)) != plain and back != value:
            fix = "make its converter or post-init method leave a finished value alone"
            raise Misfit((_first_difference(plain, again), f"changes each time the instance is built; {fix}"))
        return plain


def _first_difference(one: Any, other: Any) -> tuple[object, ...]:
    if type(one) is type(other) is list:
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if type(one) is type(other) is dict:
        for step in one:
            if one[step] != other.get(step):
                return (step, *_first_difference(one[step], other.get(step)))
    return ()


class _Walk(threading.local):
    """The state of this thread's walk. It cannot be an argument: cattrs passes its hooks only the value."""

    def __init__(self) -> None:
        self.depth = 0
        self.seen: dict[tuple[int, int, bool | None], tuple[Any, Any, Misfit | None]] = {}


_walk = _Walk()


def _is_flat_tuple(value: Any) -> bool:
    """Python shares equal tuple constants, and the lists made from them must not be shared in turn."""
    return type(value) is tuple and not any(isinstance(item, (tuple, list, dict)) for item in value)


class Guard(Wrapper):
    """Bounds the walk of a type that is recursive, or whose unions must try several members.

    It counts levels, and remembers each part's outcome until the walk ends, so that no part is
    converted twice by one form however many unions above it try again. It also stands in for a form
    that is still being built.
    """

    def wrap(self, inner: Form) -> None:
        super().wrap(inner)
        # An alias is no level of the data.
        self._levels = 0 if isinstance(inner, Wrapper) else 1

    def read(self, value: Any, stored: bool | None) -> Any:
        """With `stored` None, this dumps."""
        walk = _walk
        key = (id(self), id(value), stored)
        if (known := walk.seen.get(key)) is None:
            outer = walk.depth
            if outer + self._levels > MAX_DEPTH:
                raise TooDeep
            walk.depth = outer + self._levels
            try:
                # The value is kept so that its id is not used again.
                result = self.inner.dump(value) if stored is None else self.inner.read(value, stored)
                known = (value, result, None)
            except Misfit as misfit:
                known = (value, None, misfit.with_traceback(None))
            except RecursionError:
                raise TooDeep from None
            finally:
                walk.depth = outer
                if not outer:
                    walk.seen.clear()
            if outer and not _is_flat_tuple(value):
                walk.seen[key] = known
        if known[2] is not None:
            raise Misfit(*known[2].problems)
        return known[1]

    def dump(self, value: Any) -> Any:
        return self.read(value, None)
