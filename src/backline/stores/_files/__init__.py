"""The file store."""

from .store import FileStore

__all__ = ["FileStore"]
