"""An event-driven, actor-style job framework for trio."""

from . import result
from ._contract.asyncapi import generate_asyncapi
from ._contract.builder import ProcessorBuilder, processor
from ._contract.middleware import CallNext, Middleware, middleware, pipe
from ._contract.processor import JobSpec, NoPayload, Processor
from ._contract.router import Router, merge_routers
from ._contract.schedule import Schedule
from ._contract.serde import Serde
from ._contract.validation import validate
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
from .notify import Issue, NotifyQueue, NotifyStatistics, open_notify_queue
