"""The queue for code that has no trio loop."""

from .client import Client, connect
from .job import ClientJob

__all__ = ["Client", "ClientJob", "connect"]
