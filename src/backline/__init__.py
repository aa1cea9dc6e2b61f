"""An event-driven, actor-style job framework for trio."""

from . import events, result, stores
from ._client import Client, ClientJob, connect
from ._contract.asyncapi import generate_asyncapi
from ._contract.builder import ProcessorBuilder, processor
from ._contract.context import Context
from ._contract.middleware import CallNext, Middleware, middleware, pipe
from ._contract.processor import JobSpec, NoPayload, Processor
from ._contract.router import Router, merge_routers
from ._contract.schedule import Schedule
from ._contract.serde import Serde
from ._contract.validation import validate
from ._engine.job import Job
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
from ._model.record import JobRecord
from ._model.result import Err, Ok, Result
from ._model.states import Counts, JobErrorCode, JobState
from ._model.workers import WorkerInfo
from ._queue import Queue, open_queue, open_reaper
from ._services.overview import CronSchedule, QueueOverview
from ._services.reaper import Reaper, ReaperStatistics
from ._services.telemetry import MetricsConfig, TelemetryConfig
from .notify import Issue, NotifyQueue, NotifyStatistics, open_notify_queue

__all__ = [
    "Batch",
    "CallNext",
    "Client",
    "ClientJob",
    "Context",
    "Counts",
    "CronSchedule",
    "Err",
    "ExponentialDelay",
    "InvalidTransitionError",
    "Issue",
    "Job",
    "JobCancelledError",
    "JobErrorCode",
    "JobFailedError",
    "JobNotFoundError",
    "JobRecord",
    "JobSpec",
    "JobState",
    "LaggedError",
    "LeaderElection",
    "MetricsConfig",
    "Middleware",
    "NoPayload",
    "NonRetryableError",
    "NotifyQueue",
    "NotifyQueueStoppedError",
    "NotifyStatistics",
    "Ok",
    "ProcessingError",
    "Processor",
    "ProcessorBuilder",
    "Queue",
    "QueueClosedError",
    "QueueFullError",
    "QueueOverview",
    "Reaper",
    "ReaperStatistics",
    "Result",
    "Retention",
    "Retry",
    "RetryableError",
    "Router",
    "Schedule",
    "Serde",
    "Snooze",
    "StoreError",
    "TelemetryConfig",
    "UnknownProcessorError",
    "ValidationError",
    "WorkerError",
    "WorkerInfo",
    "connect",
    "events",
    "generate_asyncapi",
    "is_transient",
    "merge_routers",
    "middleware",
    "open_notify_queue",
    "open_queue",
    "open_reaper",
    "pipe",
    "processor",
    "result",
    "stores",
    "validate",
]
