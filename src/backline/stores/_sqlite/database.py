"""The database file: opening it without harm to one that is not ours, and running statements."""

from __future__ import annotations

import errno
import os
import re
import stat
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, reduce
from importlib.resources import files
from itertools import accumulate
from operator import iadd
from pathlib import Path
from typing import Any, Final, NoReturn, TypeVar

import apsw
import msgspec

from ..._model.errors import StoreError

T = TypeVar("T")

FORMAT_VERSION: Final = 1
APPLICATION_ID: Final = int.from_bytes(b"Bkln")
# A commit writes about six whole pages, however little changed. Smaller ones make deeper trees.
_PAGE_SIZE = 2048
_OPENING_PATIENCE = 60.0
_WORKING_PATIENCE = 2.0
# SQLite takes 512 bytes, and needs eight of them for the suffix of its journal.
_LONGEST_PATH = 503
_ROWS_AT_ONCE = 10_000
# apsw keeps no prepared statement of more than 16 KiB.
_ROWS_BOUND_AT_ONCE = 256
_BYTES_AT_ONCE = 32 * 2**20

_NOT_OURS = "it is not a Backline database; give the path of one, or of a file that does not exist yet"
_NO_ROOM = "the disk is full; free some space, or keep fewer finished jobs with retention="
_READ_ONLY = "the file or its folder is read-only; give this user write access to both"
_CAUSES: Final[dict[type[Exception], str]] = {
    apsw.BusyError: "another process keeps it locked; if that process is stopped or stuck, resume or end it",
    apsw.NotADBError: _NOT_OURS,
    apsw.CorruptError: "the file is damaged; restore a backup, or salvage it with sqlite3's .recover",
    apsw.FullError: _NO_ROOM,
    apsw.IOError: "the disk refused to read or write; check it, its free space, quotas and `ulimit -f`",
    apsw.ReadOnlyError: _READ_ONLY,
    apsw.CantOpenError: "it cannot be opened; give this user access to the file and its folder",
    apsw.TooBigError: "a value is larger than SQLite can hold; keep large data in files and pass their names",
    PermissionError: _READ_ONLY,
}

# Closing any descriptor of a file drops the whole process's locks on it, so no thread may connect
# while another makes the file.
_connecting = threading.Lock()
_open: weakref.WeakSet[Database] = weakref.WeakSet()
_encode = msgspec.json.Encoder().encode


def _read_sql(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _read_statements() -> dict[str, str]:
    statements: dict[str, str] = {}
    for part in _read_sql("queries.sql").split("-- name: ")[1:]:
        name, _, text = re.sub(r"--.*", "", part).partition("\n")
        statements[name] = text.strip().format_map(statements)
    return statements


_SQL: Final = _read_statements()


def to_json(value: object) -> str:
    return _encode(value).decode()


def explain(path: Path, error: Exception) -> StoreError:
    cause = _NO_ROOM if getattr(error, "errno", None) == errno.ENOSPC else _CAUSES.get(type(error))
    explained = _refusal(path, f"{cause or 'check the file and its folder'} ({error})")
    explained.__cause__ = error
    return explained


def _refusal(path: Path, why: str) -> StoreError:
    return StoreError(f"cannot use the SQLite store {str(path)!r}: {why}")


def portions(items: Sequence[T], sizes: Sequence[int] = (), most: int = _ROWS_AT_ONCE) -> list[Sequence[T]]:
    """Slices that are small enough for one statement, in number and in the sum of their `sizes`."""
    if len(items) == 1:
        return [items]
    slices, start = [], 0
    while start < len(items):
        end = start + most
        if sizes and sum(sizes[start:end]) > _BYTES_AT_ONCE:
            end = start + max(1, sum(total <= _BYTES_AT_ONCE for total in accumulate(sizes[start:end])))
        slices.append(items[start:end])
        start = end
    return slices


@cache
def _with_places(name: str, width: int, places: int) -> str:
    return _SQL[name].replace("$ROWS", ",".join([f"({','.join('?' * width)})"] * places))


@lru_cache(maxsize=256)
def _with_rows(name: str, width: int, count: int) -> tuple[str, tuple[None, ...]]:
    """The statement, and the parameters that pad `count` rows to the next power of two."""
    places = 1 << (count - 1).bit_length()
    return _with_places(name, width, places), (None,) * (width * (places - count))


class _Patience:
    """SQLite's own handler naps for up to 100 ms, in which a busy rival takes the lock many times over."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until = 0.0

    def __call__(self, tries: int) -> bool:
        if not tries:
            self._until = time.monotonic() + self._seconds
        time.sleep(min(0.0001 * (1 + tries // 8), 0.01))
        return time.monotonic() < self._until


class Database:
    def __init__(self, path: Path, create: bool) -> None:
        self._path = path
        self._pid = os.getpid()
        #: Symbolic links followed, as SQLite does to place the files beside it.
        self.file = Path(os.path.realpath(path))
        self._check_file(create)
        had_log = os.path.exists(f"{self.file}-wal")
        self._connection = self._connect()
        try:
            # Closing would fold a stranger's log into their file.
            self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log)
            self._cursor = self._connection.cursor()
            self._prepare(create)
        except BaseException:
            self._connection.close()
            raise
        self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)
        self._connection.set_busy_handler(_Patience(_WORKING_PATIENCE))
        with _connecting:
            _open.add(self)

    def close(self) -> None:
        with _connecting:
            _open.discard(self)
        self._connection.close()

    # Opening

    def _refuse(self, why: str) -> NoReturn:
        raise _refusal(self._path, why)

    def _check_file(self, create: bool) -> None:
        if len(os.fsencode(self.file)) > _LONGEST_PATH:
            self._refuse(f"SQLite takes a full path of at most {_LONGEST_PATH} bytes; use a shorter one")
        try:
            found = self.file.stat()
        except FileNotFoundError:
            if not create:
                self._refuse("there is no such file; check the path")
            if not self.file.parent.is_dir():
                self._refuse(f"there is no folder {str(self.file.parent)!r}; make it, or check the path")
        else:
            if not stat.S_ISREG(found.st_mode):
                self._refuse("it is a folder or a device; give the path of a file, such as jobs.db")
            # SQLite takes a file of one byte for an empty one.
            if found.st_size == 1:
                self._refuse(_NOT_OURS)
        if not os.access(self.file.parent, os.W_OK, effective_ids=True):
            self._refuse(_READ_ONLY)

    def _connect(self) -> apsw.Connection:
        with _connecting:
            if any(other.file == self.file and other._pid != self._pid for other in _open):
                self._refuse(
                    "this process was forked while the file was open, after which SQLite cannot lock it; "
                    "start processes with the 'spawn' method, or fork before opening the queue"
                )
            with suppress(FileExistsError):
                os.close(os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
            return apsw.Connection(self.file.as_uri(), flags=flags, statementcachesize=200)

    def _prepare(self, create: bool) -> None:
        if self._connection.readonly("main"):
            self._refuse(_READ_ONLY)
        # Without this, a statement is planned anew whenever a bound value might favour another index.
        self._connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, True)
        # Some locks are refused without a call to the handler, so the waiting is done here.
        patience, tries = _Patience(_OPENING_PATIENCE), 0
        while True:
            try:
                return self._adopt(create)
            except apsw.BusyError:
                self.rollback()
                if not patience(tries):
                    raise
                tries += 8

    def _adopt(self, create: bool) -> None:
        blank = self._is_blank()
        if blank and not create:
            self._refuse("it is empty, not a Backline database; check the path")
        self._cursor.execute(f"{_SQL['configure']} PRAGMA page_size = {_PAGE_SIZE}").fetchall()
        if self._cursor.execute("PRAGMA journal_mode = WAL").get != "wal":
            self._refuse("its file system cannot hold a write-ahead log; put it on a local disk")
        if blank:
            self.begin(write=True)
            if self._is_blank():
                self._cursor.execute(_read_sql("schema.sql"))
                self._connection.pragma("application_id", APPLICATION_ID)
                self._connection.pragma("user_version", FORMAT_VERSION)
            self.commit()

    def _is_blank(self) -> bool:
        application, version, tables = self.run("identify")
        if (application, version, tables) == (0, 0, 0):
            return True
        if application != APPLICATION_ID:
            self._refuse(_NOT_OURS)
        if version > FORMAT_VERSION:
            self._refuse(
                f"it has the newer format version {version}, and this Backline reads version "
                f"{FORMAT_VERSION}; upgrade Backline"
            )
        return False

    # Transactions

    def begin(self, write: bool) -> None:
        self._cursor.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def commit(self) -> None:
        self._cursor.execute("COMMIT")

    def rollback(self) -> None:
        if self._connection.in_transaction:
            self._connection.execute("ROLLBACK")

    def version(self) -> int:
        """Changes with every commit that this connection has made or seen."""
        return self._connection.data_version()

    def make_room(self) -> None:
        """Let the next write start the log afresh, in space that the log already has."""
        with suppress(apsw.Error):
            self._connection.wal_checkpoint()

    # Statements

    def run(self, name: str, *arguments: Any) -> Any:
        return self._cursor.execute(_SQL[name], arguments).get

    def read(self, name: str, shape: msgspec.json.Decoder[T], *arguments: Any) -> T:
        return shape.decode(self.run(name, *arguments))

    def read_each(self, name: str, shape: msgspec.json.Decoder[list[T]], items: Sequence[Any]) -> list[T]:
        found: list[T] = []
        for portion in portions(items):
            found += self.read(name, shape, to_json(portion))
        return found

    def delete_each(self, name: str, keys: Sequence[str]) -> None:
        for portion in portions(keys):
            self.run(name, to_json(portion))

    def write_rows(
        self,
        name: str,
        items: Sequence[Any],
        *arguments: Any,
        columns: Callable[[Any], tuple[Any, ...]] = tuple,
        sizes: Sequence[int] = (),
    ) -> None:
        """Bind each item's `columns` as `$ROWS`, and then the arguments."""
        for portion in portions(items, sizes, _ROWS_BOUND_AT_ONCE):
            values: list[Any] = reduce(iadd, map(columns, portion), [])
            statement, padding = _with_rows(name, len(values) // len(portion), len(portion))
            values += padding
            values += arguments
            self._cursor.execute(statement, values)

    def read_bytes(self, name: str, sizes: dict[int, int]) -> dict[int, bytes]:
        """The blobs with these ids, given a bound on the size of each."""
        found: dict[int, bytes] = {}
        for portion in portions(list(sizes), list(sizes.values())):
            keys, lengths, joined = self.run(name, to_json(portion))
            joined, start = joined or b"", 0
            for key, end in zip(NUMBERS.decode(keys), accumulate(NUMBERS.decode(lengths)), strict=True):
                found[key] = joined[start:end]
                start = end
        return found


NUMBERS: Final = msgspec.json.Decoder(list[int])
TEXTS: Final = msgspec.json.Decoder(list[str])
LISTS: Final = msgspec.json.Decoder(list[list[Any]])

os.register_at_fork(
    before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release
)
