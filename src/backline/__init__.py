"""An event-driven, actor-style job framework for trio."""

from ._model.errors import (
    InvalidTransitionError,
    JobCancelledError,
    JobFailedError,
    JobNotFoundError,
    LaggedError,
    NonRetryableError,
    NotifyQueueStoppedError,
    ProcessingError,
    QueueClosedError,
    QueueFullError,
    RetryableError,
    Snooze,
    StoreError,
    UnknownProcessorError,
    ValidationError,
    WorkerError,
)
from ._model.policies import Batch, ExponentialDelay, LeaderElection, Retention, Retry, is_transient
from ._model.result import Err, Ok, Result
