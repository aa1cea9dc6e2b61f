"""Helpers for testing handlers, the code that adds jobs, and stores."""

from typing import TYPE_CHECKING, Any

from ._added import assert_added, assert_not_added
from ._handler import run_handler

if TYPE_CHECKING:
    from .conformance import StoreConformance as StoreConformance

__all__ = ["assert_added", "assert_not_added", "run_handler"]


def __getattr__(name: str) -> Any:
    # It needs pytest, which the other helpers do not.
    if name == "StoreConformance":
        from .conformance import StoreConformance

        return StoreConformance
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
