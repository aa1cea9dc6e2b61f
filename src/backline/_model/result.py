"""`Ok` and `Err`: an outcome as a value."""

from __future__ import annotations

from typing import Generic, TypeAlias, TypeVar

import attrs

T_co = TypeVar("T_co", covariant=True)
E_co = TypeVar("E_co", covariant=True)


@attrs.frozen
class Ok(Generic[T_co]):
    value: T_co


@attrs.frozen
class Err(Generic[E_co]):
    error: E_co


Result: TypeAlias = Ok[T_co] | Err[E_co]
