"""The thread that notices files arriving in `pending/`. It only gives hints: exchanges take the files in."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from contextlib import closing

from .inbox import Inbox, is_candidate
from .jobfile import looks_like_ours

_STEP_MS = 25
_TICK_MS = 200
# The OS reports the store's own files too, to every process. Past this many in a batch, the watch takes
# a rest, and the scans that those exchanges make anyway stand in for it.
_BUSY_EVENTS = 50
_REST_SECONDS = 2.0
_NO_WATCH = "cannot watch %r (%s), so files saved there may take a few seconds to be noticed"

_logger = logging.getLogger("backline")


class Watch:
    def __init__(self, path: str, inbox: Inbox, wake: Callable[[], None]) -> None:
        self._path, self._inbox, self._wake = path, inbox, wake
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="backline folder watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        warned = False
        while not self._stop.is_set():
            try:
                self._watch_until_busy()
            except (OSError, RuntimeError, UnicodeError) as error:
                if not warned:
                    _logger.warning(_NO_WATCH, self._path, error)
                warned = True
            self._stop.wait(_REST_SECONDS)

    def _watch_until_busy(self) -> None:
        # The `watch` generator would log every batch of events at level INFO.
        from watchfiles._rust_notify import RustNotify

        inbox = self._inbox
        with closing(RustNotify([self._path], False, False, 0, False, False)) as watcher:
            # Files may have arrived before it was watching.
            inbox.ask_for_scan()
            while (events := watcher.watch(_TICK_MS, _STEP_MS, _TICK_MS, self._stop)) != "stop":
                names = set() if isinstance(events, str) else {os.path.basename(path) for _, path in events}
                strangers = [name for name in names if not looks_like_ours(name)]
                inbox.hint(filter(is_candidate, strangers))
                if inbox.is_due():
                    self._wake()
                if len(names) - len(strangers) > _BUSY_EVENTS:
                    return
