"""From an annotation to its form."""

from __future__ import annotations

import collections
import enum
import inspect
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, ForwardRef, TypeVar, get_args, get_origin

import typing_extensions

from ..problems import short_repr
from .base import ANYTHING, Form, Guard, Opaque, Rehearsed, Unknown, Wrapper
from .containers import Entries, FixedTuple, Items
from .fields import (
    Unresolved,
    declared_fields,
    has_fields,
    home_of_recursive_alias,
    is_named_tuple,
    resolve,
    runs_code,
    substitute,
)
from .records import ClassRecord, Field, NamedTupleRecord, Record, TypedDictRecord
from .scalars import SCALARS, Choice, Enumeration, Flags
from .unions import Union

# Each declared container, and what plain data becomes for it.
_ITEMS: dict[type, type] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_ENTRIES: dict[type, type] = {
    **{cls: cls for cls in (dict, collections.OrderedDict, collections.Counter)},
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
}
_QUALIFIERS = (
    typing.Annotated,
    typing.Final,
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)
_ALIASES = (
    typing_extensions.TypeAliasType,
    getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType),
)
_LITERALS = (typing.Literal, typing_extensions.Literal)


def form_of(annotation: Any) -> Form:
    """The form of a type. Only a type that needs guards pays for them, by being built a second time."""
    builder = _Builder(guarded=False)
    form = builder.form(annotation, None)
    if builder.needs_guards:
        form = _Builder(guarded=True).form(annotation, None)
    return Rehearsed(form.name, form) if builder.needs_rehearsal and form is not ANYTHING else form


class _Builder:
    def __init__(self, *, guarded: bool) -> None:
        self._guarded = guarded
        self._named: dict[Any, Form] = {}
        self._unfinished: set[Form] = set()
        self.needs_guards = False
        self.needs_rehearsal = False

    def form(self, hint: Any, owner: Any) -> Form:
        """`owner` is the class or alias in whose scope quoted names are looked up."""
        origin, arguments = get_origin(hint), get_args(hint)
        if hint is Any or hint is object or hint is inspect.Parameter.empty:
            return ANYTHING
        if hint is None:
            return SCALARS[type(None)]
        if isinstance(hint, str | ForwardRef):
            return self._quoted(hint, owner)
        if isinstance(hint, Unresolved):
            return Unknown(hint.text, hint.reason)
        if isinstance(hint, TypeVar):
            bound = typing.Union[hint.__constraints__] if hint.__constraints__ else hint.__bound__  # noqa: UP007
            return self.form(bound or Any, hint)
        if isinstance(hint, typing.NewType):
            return self.form(hint.__supertype__, owner)
        if hint is typing.LiteralString:
            return SCALARS[str]
        if origin in _QUALIFIERS:
            return self.form(arguments[0], owner)
        if origin in _LITERALS:
            return Choice(" | ".join(map(repr, arguments)), arguments)
        if origin in (typing.Union, types.UnionType):
            return self._union([self.form(argument, owner) for argument in arguments])
        if isinstance(alias := origin or hint, _ALIASES):
            target = substitute(alias.__value__, dict(zip(alias.__type_params__, arguments, strict=False)))
            return self._once(hint, alias.__name__, lambda name: Wrapper(name, self.form(target, alias)))
        if isinstance(origin or hint, type):
            return self._class(hint, origin or hint, owner)
        if hint is typing.Final:
            return ANYTHING
        if type(hint).__module__ in ("typing", "typing_extensions") or callable(hint):
            return Opaque(getattr(hint, "__name__", None) or short_repr(hint))
        raise TypeError(f"{short_repr(hint)} is not a type; use a class or an annotation such as list[int]")

    def _quoted(self, hint: str | ForwardRef, owner: Any) -> Form:
        target = resolve(hint, owner)
        if isinstance(target, Unresolved) and (home := home_of_recursive_alias(target.text)):
            target, owner = resolve(target.text, home), home
        if not get_origin(target) or _has_a_name(get_origin(target)):
            return self.form(target, owner)
        # `Tree = list["Tree"]` is recursive through nothing but the quoted name.
        name = hint if isinstance(hint, str) else hint.__forward_arg__
        return self._once((name, owner), name, lambda name: Wrapper(name, self.form(target, owner)))

    def _class(self, hint: Any, cls: Any, owner: Any) -> Form:
        if cls in SCALARS:
            return SCALARS[cls]
        if issubclass(cls, enum.Flag):
            return Flags(cls)
        if issubclass(cls, enum.Enum):
            return Enumeration(cls) if len(cls) else Opaque(cls.__name__, cls)
        if cls in _ITEMS or cls in _ENTRIES:
            return self._guard(self._container(hint, cls, owner))
        if has_fields(cls):
            arguments = tuple(resolve(argument, owner) for argument in get_args(hint))
            return self._once(hint, _name(hint), lambda name: self._record(name, cls, arguments))
        return Opaque(cls.__name__, cls if _supports_isinstance(cls) else object)

    def _container(self, hint: Any, cls: type, owner: Any) -> Form:
        arguments = get_args(hint)
        parts = [self.form(argument, owner) for argument in arguments if argument is not ...]
        names = [part.name for part in parts] + ["..."] * (... in arguments)
        name = f"{cls.__name__}[{', '.join(names)}]" if names else cls.__name__
        if cls is tuple and ... not in arguments and hasattr(hint, "__args__"):
            return FixedTuple(name, parts)
        first, second, *_ = *parts, ANYTHING, ANYTHING
        if cls in _ITEMS:
            return Items(name, cls, _ITEMS[cls], first)
        return Entries(
            name, cls, _ENTRIES[cls], first, SCALARS[int] if cls is collections.Counter else second
        )

    def _record(self, name: str, cls: type, arguments: tuple[Any, ...]) -> Record:
        fields = [
            Field(
                field.key, field.attribute, self.form(field.hint, field.owner), field.required, field.in_init
            )
            for field in declared_fields(cls, arguments)
        ]
        self.needs_rehearsal |= runs_code(cls)
        if typing_extensions.is_typeddict(cls):
            return TypedDictRecord(name, cls, fields)
        return (NamedTupleRecord if is_named_tuple(cls) else ClassRecord)(name, cls, fields)

    def _union(self, members: list[Form]) -> Form:
        if ANYTHING in members:
            return ANYTHING
        union = Union(" | ".join(member.name for member in members), members)
        if sum(isinstance(m, Record | Items | FixedTuple | Entries | Wrapper) for m in members) > 1:
            self.needs_guards = True
        return union

    def _guard(self, form: Form) -> Form:
        return Guard(form.name, form) if self._guarded else form

    def _once(self, key: Any, name: str, build: Callable[[str], Form]) -> Form:
        """Build a named type once. While that goes on, references to it get the guard that will hold it."""
        try:
            known = self._named.get(key)
        except TypeError:  # Annotated arguments need not be hashable.
            known = self._named.get(key := repr(key))
        if known:
            self.needs_guards |= known in self._unfinished
            return known
        guard = self._named[key] = Guard(name, Opaque(name))
        self._unfinished.add(guard)
        form = build(name)
        form.identity = key
        self._unfinished.remove(guard)
        guard.wrap(form)
        if not self._guarded:
            self._named[key] = form
        return self._named[key]


def _has_a_name(origin: Any) -> bool:
    return isinstance(origin, _ALIASES) or (isinstance(origin, type) and has_fields(origin))


def _name(hint: Any) -> str:
    """`Page[User]`, without the modules that its repr has."""
    name = getattr(get_origin(hint) or hint, "__name__", None) or repr(hint)
    arguments = get_args(hint)
    return f"{name}[{', '.join(map(_name, arguments))}]" if arguments else name


def _supports_isinstance(cls: type) -> bool:
    """A protocol's instances are not known by their class, nor are files by `typing.IO`."""
    return not typing_extensions.is_protocol(cls) and cls not in (typing.IO, typing.TextIO, typing.BinaryIO)
