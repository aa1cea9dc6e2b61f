"""Routers whose AsyncAPI documents are hard to get right."""

import dataclasses
import enum
import socket
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, Literal, TypedDict, TypeVar
from uuid import UUID

import attrs
from typing_extensions import TypeAliasType

import backline

T = TypeVar("T")


def taking(annotation):
    async def handler(payload):
        pass

    return backline.processor.input(annotation)(handler)


def router_of(types):
    return backline.Router({name: taking(annotation) for name, annotation in types.items()})


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@attrs.frozen
class Mail:
    to: str
    copies: int = 1


@attrs.frozen
class Folder:
    files: "list[File]"
    parent: "Folder | None" = None


@dataclasses.dataclass
class File:
    folder: Folder | None


@attrs.frozen
class Created:
    id: int


@attrs.frozen
class Deleted:
    id: int


@attrs.frozen
class Page(Generic[T]):
    rows: list[T]


@attrs.frozen
class Everything:
    moments: tuple[datetime, date, time, timedelta]
    texts: tuple[UUID, Decimal, Path, bytes]
    nothing: tuple[()]
    size: Size
    mode: Literal["a", 1, None]
    scores: dict[int, set[float]]
    extra: Any


Json = TypeAliasType("Json", "int | str | list[Json | None] | dict[str, Json]")
OddKeys = TypedDict("OddKeys", {"a/b": int, "it's": str, "": bool, "type": str, "properties": Mail})
OtherMail = attrs.make_class("Mail", {"subject": attrs.field(type=str)})
NamedLikeAPayload = attrs.make_class("ABPayload", {"n": attrs.field(type=int)})
NotAscii = attrs.make_class("Заказ", {"n": attrs.field(type=int)})

ODD_NAMES = ["a b", "a/b", "a~b", "a%20b", "почта", "邮件", "1st", "-", "a{b}", "a?b=c", "a#b", "$ref", "x-y"]

ROUTERS = {
    "empty": router_of({}),
    "scalars": router_of({"all": Everything, "any": Any, "int": int, "none": None, "keys": OddKeys}),
    "recursive": router_of({"folder": Folder, "file": File, "files": list[File], "json": Json}),
    "unions": router_of({"event": Created | Deleted | None, "pages": Page[Mail] | Page[Folder] | str}),
    "colliding": router_of(
        {"a.b": tuple[Mail, OtherMail], "a-b": list[NamedLikeAPayload], "a_b": Mail, "a_b_2": Mail, "aB": int}
    ),
    "odd names": router_of(dict.fromkeys(ODD_NAMES, list[NotAscii])),
    "fallback": router_of({"socket": tuple[Folder, socket.socket], "folder": list[Folder]}),
}
