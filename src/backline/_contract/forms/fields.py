"""Finding the fields of a class, and the types that their annotations stand for."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ForwardRef, TypeVar, get_args, get_origin

import attrs
from typing_extensions import NotRequired, ReadOnly, Required, is_typeddict  # noqa: UP035

Bindings = dict[Any, Any]


@attrs.frozen
class Declared:
    """A field as its class declares it. `owner` is the class in whose scope the annotation was written."""

    key: str
    attribute: str
    hint: Any
    owner: type
    required: bool
    in_init: bool = True


@attrs.frozen
class Unresolved:
    """An annotation that cannot be evaluated, such as a name imported only for type checkers."""

    text: str
    reason: str


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(cls: type) -> bool:
    return attrs.has(cls) or dataclasses.is_dataclass(cls) or is_typeddict(cls) or is_named_tuple(cls)


def runs_code(cls: type) -> bool:
    """Whether making an instance can change the values that it is given."""
    converts = attrs.has(cls) and any(field.converter for field in attrs.fields(cls))
    return converts or hasattr(cls, "__post_init__") or hasattr(cls, "__attrs_post_init__")


def declared_fields(cls: Any, arguments: tuple[Any, ...]) -> Iterator[Declared]:
    """The fields of `cls[arguments]`, with annotations evaluated and type variables filled in."""
    bindings = _bindings(cls, arguments)
    for name, key, required, in_init, fallback in _signature(cls):
        owner = next((base for base in cls.__mro__ if name in _annotations(base)), cls)
        hint = resolve(_annotations(owner).get(name, fallback), owner)
        if isinstance(hint, Unresolved) and fallback is not Any:
            hint = resolve(fallback, owner)  # `attrs.resolve_types` may have been given the missing names.
        if is_typeddict(cls):
            required = _is_required(hint, required)
            owner = _typeddict_owner(cls, name)
        if isinstance(hint, dataclasses.InitVar):
            hint = hint.type
        yield Declared(key, name, substitute(hint, bindings.get(owner, {})), owner, required, in_init)


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _signature(cls: Any) -> Iterator[tuple[str, str, bool, bool, Any]]:
    """Attribute, key, required, in `__init__`, and the type to use if it has no annotation.

    A field outside `__init__` is data only if it takes part in equality; otherwise it is a cache or a lock.
    """
    if is_typeddict(cls):
        for name in _annotations(cls):
            yield name, name, name in cls.__required_keys__, True, Any
    elif is_named_tuple(cls):
        for name in cls._fields:
            yield name, name, name not in cls._field_defaults, True, Any
    elif attrs.has(cls):
        for a in attrs.fields(cls):
            if a.init or a.eq:
                yield a.name, a.alias, a.init and a.default is attrs.NOTHING, a.init, a.type or Any
    else:
        parameters = inspect.signature(cls.__init__).parameters
        real = {field.name for field in dataclasses.fields(cls)}
        for name, f in cls.__dataclass_fields__.items():
            # Among the rest are InitVars, which `__init__` takes, and ClassVars, which it does not.
            if (f.init or f.compare) if name in real else name in parameters:
                no_default = f.default is f.default_factory is dataclasses.MISSING
                yield name, name, f.init and no_default, f.init, Any


def _is_required(hint: Any, by_default: bool) -> bool:
    """`__required_keys__` misses the markers in annotations that are strings."""
    while get_origin(hint) in (typing.Annotated, ReadOnly):
        hint = get_args(hint)[0]
    return get_origin(hint) is Required or (by_default and get_origin(hint) is not NotRequired)


def _bases(cls: type) -> tuple[Any, ...]:
    bases: tuple[Any, ...] = vars(cls).get("__orig_bases__", cls.__bases__)
    return tuple(base for base in bases if isinstance(get_origin(base) or base, type))


def _typeddict_owner(cls: type, name: str) -> type:
    """A TypedDict copies its bases' annotations and leaves them out of its MRO."""
    for base in (get_origin(base) or base for base in _bases(cls)):
        if is_typeddict(base) and name in _annotations(base):
            return _typeddict_owner(base, name)
    return cls


def _bindings(cls: type, arguments: tuple[Any, ...]) -> dict[type, Bindings]:
    """What each type variable means, for the class and each of its bases."""
    own = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    found = {cls: own}
    for base in _bases(cls):
        passed = tuple(substitute(argument, own) for argument in get_args(base))
        found = _bindings(get_origin(base) or base, passed) | found
    return found


def substitute(hint: Any, bindings: Bindings) -> Any:
    if isinstance(hint, TypeVar):
        return bindings.get(hint, hint)
    if bindings and get_origin(hint) and (parameters := getattr(hint, "__parameters__", ())):
        return hint[tuple(bindings.get(parameter, parameter) for parameter in parameters)]
    return hint


def resolve(hint: Any, owner: Any) -> Any:
    """Evaluate an annotation that is text, in the scope of the class or alias that has it."""
    if not isinstance(hint, str | ForwardRef):
        return hint
    text = hint if isinstance(hint, str) else hint.__forward_arg__
    module = sys.modules.get(getattr(hint, "__forward_module__", None) or getattr(owner, "__module__", ""))
    if isinstance(owner, ModuleType):
        module = owner
    # The module's names come before the class's, or a field `date: date = None` would hide its own type.
    scope = {name: x for name, x in getattr(owner, "__dict__", {}).items() if _could_be_a_type(x)}
    scope |= vars(module) if module else {}
    if hasattr(owner, "__name__") and not isinstance(owner, ModuleType):
        scope |= {x.__name__: x for x in (owner, *getattr(owner, "__type_params__", ()))}
    try:
        evaluated = eval(text, scope)
    except Exception as error:
        return Unresolved(text, str(error))
    # Quotes in a module that postpones its annotations give text within text.
    return resolve(evaluated, owner) if evaluated != text and text[:1] in "'\"" else evaluated


def home_of_recursive_alias(name: str) -> ModuleType | None:
    """A module with `name = ... "name" ...`, if all that have one agree on it.

    Before the `type` statement that is how an alias recurses, and the quoted name does not record its module.
    """
    homes = []
    for module in list(sys.modules.values()):
        alias = vars(module).get(name) if type(module) is ModuleType else None
        if alias is not None and get_origin(alias) and repr(name) in repr(alias):
            homes.append((module, alias))
    return homes[0][0] if homes and all(alias == homes[0][1] for _, alias in homes) else None


def _could_be_a_type(value: Any) -> bool:
    return isinstance(value, type) or get_origin(value) is not None
