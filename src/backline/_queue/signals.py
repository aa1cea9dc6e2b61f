"""SIGTERM and SIGINT, for every queue that serves.

A process has one handler for a signal. Of several `trio.open_signal_receiver` blocks only the newest hears
it, and unless they end in order, a dead handler is left in place.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

_listeners: dict[Callable[[int], None], trio.lowlevel.TrioToken] = {}
_replaced: dict[int, Any] = {}


def _handle(number: int, frame: object) -> None:
    for listener, token in _listeners.items():
        token.run_sync_soon(listener, number, idempotent=True)


@contextmanager
@trio.lowlevel.enable_ki_protection
def hear_stop_signals(listener: Callable[[int], None]) -> Iterator[None]:
    """Call `listener` on the loop for each signal."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("serve() waits for signals, which only the main thread gets; call stop() instead")
    _listeners[listener] = trio.lowlevel.current_trio_token()
    if not _replaced:
        _replaced.update({each: signal.signal(each, _handle) for each in (signal.SIGTERM, signal.SIGINT)})
    try:
        yield
    finally:
        while len(_listeners) == 1 and _replaced:
            signal.signal(*_replaced.popitem())
        del _listeners[listener]
