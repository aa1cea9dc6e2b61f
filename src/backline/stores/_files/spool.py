"""The journal, the replica and the job files, kept in step. Callers hold the folder's lock.

An exchange takes effect when its line in the journal is synced. The job files are written after that,
unsynced, and then the journal is marked. So there are four ways to recover:

- A commit with no mark: its process died or could not write. Whoever comes next files those jobs.
- Commits in a folder that nobody has open: the power may have failed, so every dirty job is filed again.
- A commit that could not be written: the replica is ahead of the journal, and is read anew.
- No journal, because a damaged one was deleted: the next process to open the folder rebuilds it.
"""

from __future__ import annotations

import errno
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..._model.errors import StoreError
from ..._model.run import Run
from ..port import Call, Notice
from .calls import READS
from .folder import Folder
from .index import dump_ledger
from .journal import HEADROOM, Journal, encode
from .rebuild import rebuild
from .replica import Replica

_CHECKPOINT_RETRY_SECONDS = 5.0
_FREEING = frozenset({"prune", "forget"})

_logger = logging.getLogger("backline")


class _Budget:
    """Refuses new jobs that would not fit, before they change anything."""

    def __init__(self, folder: Folder, journal: Journal, trouble: OSError | None) -> None:
        self._folder, self._journal, self._trouble = folder, journal, trouble
        self._disk: os.statvfs_result | None = None
        self._length = self.files = 0

    def admit(self, runs: Sequence[Run], length: int) -> None:
        length, files = self._length + length, self.files + len(runs)
        try:
            if self._trouble is not None:
                raise self._trouble.with_traceback(None)
            disk = self._disk = self._disk or os.statvfs(self._folder.root)
            # Once in the journal and once in the files. A total of 0 means that the disk does not say.
            needed = 2 * length + files * min(disk.f_frsize, 4096) + 2 * HEADROOM
            if (disk.f_blocks and needed > disk.f_bavail * disk.f_frsize) or 0 < disk.f_favail < files + 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._journal.make_room(length + HEADROOM)
        except OSError as error:
            raise self._folder.error(error) from error
        self._length, self.files = length, files


class Spool:
    def __init__(
        self, folder: Folder, is_dead: Callable[[str], bool], tell: Callable[[Notice], None]
    ) -> None:
        self._folder, self._is_dead, self._tell = folder, is_dead, tell
        labelled = folder.is_labelled()
        folder.discard_draft()
        if not os.path.lexists(folder.journal):
            Journal.begin(folder, None, dump_ledger(rebuild(folder)))
        if not labelled:
            folder.sync_folders("state")
            folder.label()
        self._journal: Journal | None = None
        self.replica = Replica(folder)
        #: Why the files are behind the journal.
        self._trouble: OSError | None = None
        self._next_checkpoint = 0.0

    def open(self) -> None:
        self.catch_up()
        assert self._journal is not None
        if self._journal.has_commits() and self._folder.is_deserted():
            # Through the journal, so that the others know if this process does not finish.
            self._journal.commit(encode(refile := {"refile": True}))
            self.replica.replay(refile)
            self._file_jobs()
            self.checkpoint()
        self._folder.arrive()

    def close(self) -> None:
        self._folder.leave()
        self._forget()

    def _forget(self) -> None:
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    # Following the journal

    def catch_up(self) -> None:
        """Replay what other processes did, and finish what they left undone."""
        try:
            if self._journal is not None:
                self._replay(self._journal)
            if self._journal is None or not self._journal.is_current():
                self._turn_over()
        except BaseException:
            self._forget()
            raise
        if self.replica.unfiled:
            assert self._journal is not None
            self._journal.sync()
            if self._trouble is None:
                self._tell(Notice(None, None, None, vacancy=True))
            self._file_jobs()
        else:
            self._trouble = None

    def _turn_over(self) -> None:
        self._folder.is_labelled()
        previous, journal = self._journal, Journal(self._folder)
        self._forget()
        self._journal = journal
        if previous is not None and journal.follows == previous.generation:
            self.replica.shed_bodies()
        else:
            self.replica = Replica(self._folder, journal.index())
        self._replay(journal)
        journal.check_tail()

    def _replay(self, journal: Journal) -> None:
        for commit in journal.news():
            if commit is None:
                self.replica.unfiled = {}
            else:
                self.replica.replay(commit)
        self.replica.end()

    # Exchanges

    def perform(self, calls: Sequence[Call], sources: Mapping[str, str]) -> list[Any]:
        """`sources` names the folder of each new job that has a file already."""
        refusal: StoreError | None = None
        # If the commit does not fit, try the calls that free space, and last those that only read.
        for allowed in None, READS | _FREEING, READS:
            if self._journal is None:
                self.catch_up()
            chosen = [allowed is None or name in allowed for name, _ in calls]
            try:
                answers = self._transact(
                    [call for call, yes in zip(calls, chosen, strict=True) if yes], sources
                )
            except OSError as error:
                refusal = self._folder.error(error)
                sources = {}
            else:
                given = iter(answers)
                return [next(given) if yes else refusal for yes in chosen]
        return [refusal] * len(calls)

    def _transact(self, calls: Sequence[Call], sources: Mapping[str, str]) -> list[Any]:
        journal, replica = self._journal, self.replica
        assert journal is not None
        change = replica.begin(time.time(), self._is_dead)
        budget = _Budget(self._folder, journal, self._trouble)
        try:
            answers = []
            for name, arguments in calls:
                runs = _new_runs(name, arguments)
                answers.append(replica.apply(name, arguments, partial(budget.admit, runs) if runs else None))
            if change.calls:
                journal.commit(replica.commit_text())
                notice = replica.committed(sources)
                self._file_jobs()
                self._tell(notice)
                if not (budget.files or change.moved):
                    self._folder.prepare_draft()
        except BaseException:
            self._forget()
            raise
        finally:
            replica.end()
        if journal.is_overgrown() and time.monotonic() > self._next_checkpoint:
            self.checkpoint()
        return answers

    def _file_jobs(self) -> None:
        """The jobs are safe in the journal, so a failure only holds back new ones until it is mended."""
        assert self._journal is not None
        try:
            self.replica.file_jobs()
            self._journal.mark()
        except OSError as error:
            if self._trouble is None:
                _logger.warning("the job files are out of date for now: %s", self._folder.error(error))
            self._trouble = error
            # Somebody may have cleared out finished jobs by removing their folder.
            with suppress(OSError):
                self._folder.make_folders()
        else:
            self._trouble = None

    def checkpoint(self) -> None:
        """Sync the files and start a new journal. The old one serves on if that fails."""
        journal = self._journal
        if journal is None or self.replica.unfiled or not journal.has_commits():
            return
        try:
            self._folder.sync_files(self.replica.dirty_files())
            Journal.begin(self._folder, journal.generation, self.replica.index())
            self.catch_up()
        except (OSError, StoreError) as error:
            _logger.warning("the journal %r could not be shortened: %s", self._folder.journal, error)
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_RETRY_SECONDS


def _new_runs(name: str, arguments: Sequence[Any]) -> Sequence[Run]:
    runs: Sequence[Run] = arguments[0] if name == "add" else arguments[3] if name == "advance" else ()
    return runs
