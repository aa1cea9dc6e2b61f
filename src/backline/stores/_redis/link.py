"""An open store's connections: one for the script, and the listener's.

Nothing here sends a request twice unless the server has said that it did not run it. After any other
failure the connection is dropped, so a late reply cannot be taken for the next request's, and the engine
sends the exchange again under its ticket.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import redis

from ..._model.errors import StoreError
from ..port import Call, Notice, Ticket
from .exchange import Exchange
from .listener import Listener, notice_of
from .records import unpack
from .replicas import Replicas, read_info
from .script import script
from .server import Server

_FAILURES = (redis.RedisError, OSError)
# A socket's timeout covers one whole write, so a large request goes in pieces.
_PIECE = 2**20
_SECONDS_FOR_A_PIECE = 0.5
# Once a script has ended, the server may answer a PING just before it sends the script's reply.
_MOMENT = 0.05


class Link:
    def __init__(self, server: Server, replicas: int | None, announce: Callable[[Notice], None]) -> None:
        self._server, self._announce = server, announce
        self._key = f"{{{server.prefix}}}:".encode("utf-8", "surrogatepass")
        # Channels, unlike keys, are shared by all of a server's databases.
        self._channel = self._key + f"notices:{server.database}".encode()
        self._origin = self._key + secrets.token_hex(8).encode()
        self._call = self._head(b"EVALSHA", script().sha)
        self._connection = server.connection()
        self._replicas = Replicas(replicas, self._command, server.timeout)
        self._exchanges: dict[str, Exchange] = {}
        self._is_up = False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._connection.disconnect)
            try:
                _check_fitness(server.name, self._connect())
                self._step(Exchange([], 0), None)
                self._listener = Listener(server, self._channel, self._origin, announce)
            except _FAILURES as error:
                raise server.explain(error) from None
            on_failure.pop_all()
        self._is_up = True

    def close(self) -> None:
        self._listener.close()
        self._connection.disconnect()

    def leave(self, member_id: str) -> None:
        """Drop a member's receipt, unless that means waiting for a server that is out of reach."""
        if self._exchanges.pop(member_id, None) and self._is_up:
            with contextlib.suppress(StoreError):
                self.exchange([("leave", (member_id,))], None)

    def exchange(self, calls: Sequence[Call], ticket: Ticket | None) -> list[Any]:
        if ticket is None:
            member, exchange = None, Exchange(calls, 0)
        else:
            member, known = ticket.member, self._exchanges.get(ticket.member)
            is_sent_again = known is not None and known.number == ticket.number
            exchange = self._exchanges[member] = (
                known if known and is_sent_again else Exchange(calls, ticket.number)
            )
        try:
            if not self._is_up:
                self._connect()
            while exchange.open:
                self._step(exchange, member)
        except BaseException as error:
            exchange.in_doubt, self._is_up = True, False
            self._connection.disconnect()
            if isinstance(error, _FAILURES):
                raise self._server.explain(error) from None
            raise
        if not self._is_up:
            self._is_up = True
            # The listener's connection may have died in silence, or lead to a former primary.
            self._listener.interrupt()
            self._announce(Notice(reconnected=True))
        return exchange.answers

    def _connect(self) -> dict[str, str]:
        self._connection.connect()
        info = read_info(self._command)
        self._replicas.meet(info)
        return info

    def _command(self, *arguments: Any) -> Any:
        self._connection.send_command(*arguments)
        return self._connection.read_response()

    def _step(self, exchange: Exchange, member: str | None) -> None:
        header = (
            self._channel,
            self._origin,
            member or False,
            exchange.number,
            exchange.step,
            exchange.in_doubt,
        )
        requests = exchange.requests()
        try:
            reply = self._run_script([exchange.pack((*header, False)), *requests], when_full=False)
        except redis.exceptions.OutOfMemoryError:
            reply = self._run_script([exchange.pack((*header, True)), *requests], when_full=True)
        replies, wrote, work, jobs, revoked, vacancy = unpack(reply)
        if wrote:
            self._replicas.confirm()
        exchange.take(replies)
        if work or jobs or vacancy:
            self._announce(notice_of(work, jobs, revoked, vacancy))

    def _run_script(self, values: list[bytes], *, when_full: bool) -> Any:
        argument = b"".join(values)
        try:
            return self._send(
                self._head(b"EVALSHA", script(when_full=True).sha) if when_full else self._call, argument
            )
        except redis.exceptions.NoScriptError:
            return self._send(self._head(b"EVAL", script(when_full=when_full).source), argument)

    def _head(self, command: bytes, body: bytes) -> bytes:
        parts = command, body, b"1", self._key
        return b"*5\r\n" + b"".join(b"$%d\r\n%b\r\n" % (len(part), part) for part in parts)

    def _send(self, head: bytes, argument: bytes) -> Any:
        request = memoryview(b"%b$%d\r\n%b\r\n" % (head, len(argument), argument))
        pieces = [request[start : start + _PIECE] for start in range(0, len(request), _PIECE)]
        self._connection.send_packed_command(pieces, check_health=False)
        if len(pieces) > 1:
            # A large add takes the server a while, on top of the usual timeout.
            self._connection.can_read(len(pieces) * _SECONDS_FOR_A_PIECE)
        while True:
            try:
                return self._connection.read_response(disconnect_on_error=False)
            except redis.TimeoutError:
                # A small request, such as the end of a job with many dependents, can take long too.
                if not (self._server.is_running_a_script() or self._connection.can_read(_MOMENT)):
                    raise


def _check_fitness(name: str, info: dict[str, str]) -> None:
    version, policy = info.get("redis_version", "7"), info.get("maxmemory_policy", "")
    if int(version.partition(".")[0]) < 7:
        raise StoreError(f"{name} is version {version}; Backline needs Redis 7 or later, or Valkey")
    if policy.startswith("allkeys"):
        raise StoreError(
            f"{name} has maxmemory-policy {policy}, which drops jobs when memory is full; "
            "set it to noeviction"
        )
