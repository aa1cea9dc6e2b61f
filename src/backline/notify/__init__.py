"""A coalescing queue for "this thing has changed" notifications."""

from .._model.errors import NotifyQueueStoppedError
from ._open import open_notify_queue
from ._queue import NotifyQueue
from ._references import NotifyStatistics
from ._runner import Issue

__all__ = ["Issue", "NotifyQueue", "NotifyQueueStoppedError", "NotifyStatistics", "open_notify_queue"]
