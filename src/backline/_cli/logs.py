"""The log of a command that keeps running."""

from __future__ import annotations

import logging
import sys

import click

from .._model.printable import printable

log = logging.getLogger("backline")

level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="The least that is logged.",
)

_COLOURS = {"INFO": "green", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._coloured = sys.stderr.isatty()
        self._formatter = logging.Formatter()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, because a progress bar stands in for it.
            sys.stderr.write(self.format(record) + "\n")
        except OSError:
            pass  # A reader of the log that goes away must not take the jobs with it.
        except Exception:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        time, level = self._formatter.formatTime(record, "%Y-%m-%d %H:%M:%S"), f"{record.levelname:<7}"
        if self._coloured:
            time, level = click.style(time, dim=True), click.style(level, fg=_COLOURS.get(record.levelname))
        source = "" if record.name == log.name else f"{record.name}: "
        # Indented, so that no line of a message can pass for an entry.
        message = printable(source + self._formatter.format(record)).replace("\n", "\n    ")
        return f"{time} {level} {message}"


def start_logging(level: str) -> None:
    """Handlers that the user's module has set up are left as they are."""
    logging.basicConfig(level=level.upper(), handlers=[_Handler()])
    log.setLevel(level.upper())
