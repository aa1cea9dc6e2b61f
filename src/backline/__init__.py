"""An event-driven, actor-style job framework for trio."""

from . import result
from ._contract.builder import ProcessorBuilder, processor
from ._contract.middleware import CallNext, Middleware, middleware, pipe
from ._contract.processor import JobSpec, NoPayload, Processor
from ._contract.router import Router, merge_routers
from ._contract.schedule import Schedule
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
