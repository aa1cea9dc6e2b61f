"""`RedisStore`. This module loads without the `redis` extra, and the rest of the package does not."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..._model import options
from ..._model.errors import StoreError
from ..port import Call, Member, Store, Ticket

if TYPE_CHECKING:
    import redis

    from .link import Link


def _as_exchange(name: str) -> Any:
    def operation(store: RedisStore, *arguments: Any) -> Any:
        [answer] = store.exchange([(name, arguments)])
        if isinstance(answer, Exception):
            raise answer
        return answer

    return operation


class RedisStore(Store):
    """Keeps jobs in Redis 7 or later, or Valkey, for workers on any number of machines.

    Give a URL, or a `redis.Redis` whose settings the store copies for connections of its own. Stores with
    different prefixes share nothing; the default is the URL's `?prefix=`, or else "backline".

    A write is answered once `replicas` replicas have it. The default is one while the server has one.
    """

    def __init__(
        self, url_or_client: str | redis.Redis, *, prefix: str | None = None, replicas: int | None = None
    ) -> None:
        super().__init__()
        if not (find_spec("redis") and find_spec("msgpack")):
            raise StoreError("the Redis store needs an extra; run `pip install 'backline[redis]'`")
        from .server import Server

        self._server = Server(url_or_client, prefix)
        self._replicas = None if replicas is None else options.whole("replicas", replicas, 0)
        self._link: Link | None = None

    def __repr__(self) -> str:
        return f"<RedisStore: {self._server.name}, database {self._server.database}, prefix {self.prefix!r}>"

    @property
    def prefix(self) -> str:
        return self._server.prefix

    def connect(self) -> None:
        from .link import Link

        self._link = Link(self._server, self._replicas, self.announce)

    def disconnect(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None

    def close(self, member: Member) -> None:
        with self._lock:
            if self._link is not None:
                self._link.leave(member.id)
            super().close(member)

    def exchange(self, calls: Sequence[Call], ticket: Ticket | None = None) -> list[Any]:
        with self._lock:
            if self._link is None:
                raise StoreError(f"{self!r} is not open; pass it to open_queue(store=...)")
            return self._link.exchange(calls, ticket)

    add = _as_exchange("add")
    advance = _as_exchange("advance")
    claim = _as_exchange("claim")
    settle = _as_exchange("settle")
    report = _as_exchange("report")
    renew = _as_exchange("renew")
    cancel = _as_exchange("cancel")
    release = _as_exchange("release")
    retry = _as_exchange("retry")
    pause = _as_exchange("pause")
    get = _as_exchange("get")
    history = _as_exchange("history")
    find = _as_exchange("find")
    busy = _as_exchange("busy")
    overview = _as_exchange("overview")
    expiry = _as_exchange("expiry")
    reap = _as_exchange("reap")
    lock = _as_exchange("lock")
    prune = _as_exchange("prune")
    forget = _as_exchange("forget")
