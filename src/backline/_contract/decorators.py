"""The decorator's signatures, for type checkers only.

Overloads are tried in order, and a bare type variable matches anything. So a handler that returns a
Result comes before one that returns a plain value, an async one before a sync one, and one that takes
only `ctx` before one that takes a payload.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, Unpack, overload

from .._model.policies import Batch
from .._model.result import Err, Ok
from .processor import NoPayload, Processor, ProcessorOptions

P = TypeVar("P")
R = TypeVar("R")
P_contra = TypeVar("P_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)
Builder_co = TypeVar("Builder_co", covariant=True)


class _ContextOnly(Protocol[R_co]):
    def __call__(self, *, ctx: Any) -> R_co: ...


class _PayloadAndContext(Protocol[P_contra, R_co]):
    def __call__(self, payload: P_contra, /, *, ctx: Any) -> R_co: ...


_Takes: TypeAlias = Callable[[P], R] | _PayloadAndContext[P, R]
_Wrapped: TypeAlias = Awaitable[Ok[R] | Err[Any]] | Ok[R] | Err[Any]
_Plain: TypeAlias = R | Err[Any]
_AllWrapped: TypeAlias = Awaitable[Sequence[Ok[R] | Err[Any]]] | Sequence[Ok[R] | Err[Any]]
_AllPlain: TypeAlias = Awaitable[Sequence[R | Err[Any]]] | Sequence[R | Err[Any]]
_Options: TypeAlias = ProcessorOptions


class BatchDecorator(Protocol):
    """Takes a handler of a list. The processor's types are those of one item."""

    @overload
    def __call__(self, handler: _Takes[list[P], _AllWrapped[R]], /) -> Processor[P, R]: ...
    @overload
    def __call__(self, handler: _Takes[list[P], _AllPlain[R]], /) -> Processor[P, R]: ...
    @overload
    def __call__(self, handler: _Takes[list[P], Awaitable[None] | None], /) -> Processor[P, None]: ...
    @overload
    def __call__(self, handler: Callable[..., object], /) -> Processor[Any, Any]: ...


class Decorator(Protocol[Builder_co]):
    """Takes a handler, options, or both."""

    @overload
    def __call__(self, *, batch: Batch, **options: Unpack[_Options]) -> BatchDecorator: ...
    @overload
    def __call__(self, **options: Unpack[_Options]) -> Builder_co: ...
    @overload
    def __call__(
        self, handler: _ContextOnly[_Wrapped[R]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: _ContextOnly[Awaitable[_Plain[R]]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: _ContextOnly[_Plain[R]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: _Takes[P, _Wrapped[R]], /, **options: Unpack[_Options]
    ) -> Processor[P, R]: ...
    @overload
    def __call__(
        self, handler: _Takes[P, Awaitable[_Plain[R]]], /, **options: Unpack[_Options]
    ) -> Processor[P, R]: ...
    @overload
    def __call__(self, handler: _Takes[P, _Plain[R]], /, **options: Unpack[_Options]) -> Processor[P, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[Any, P], _Wrapped[R]], /, **options: Unpack[_Options]
    ) -> Processor[P, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[Any, P], Awaitable[_Plain[R]]], /, **options: Unpack[_Options]
    ) -> Processor[P, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[Any, P], _Plain[R]], /, **options: Unpack[_Options]
    ) -> Processor[P, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[], _Wrapped[R]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[], Awaitable[_Plain[R]]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[], _Plain[R]], /, **options: Unpack[_Options]
    ) -> Processor[NoPayload, R]: ...
    @overload
    def __call__(
        self, handler: Callable[..., object], /, *, batch: Batch | None = None, **options: Unpack[_Options]
    ) -> Processor[Any, Any]: ...
