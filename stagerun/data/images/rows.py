"""Finds a chat's images, in its messages and in the row's columns. No file is opened here."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import HOLDS_IMAGE, Chat, Message, is_image_part
from stagerun.data.images import files
from stagerun.data.images.files import Source
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.spec.key_rules import split_list

_MARK = "<image>"
# As data sets place it. Inside a line it may be markup that the row is about.
_LONE_MARK = re.compile(r"^\s*<image>|<image>\s*$|<img>[^<>]+</img>|<\|image_pad\|>", re.MULTILINE)
_LIKE_A_PATH = re.compile(r"[^\n]{1,1000}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_PROMPTS = ("question", "problem", "query", "instruction", "input", "caption")
_ANSWERS = ("answer", "answers", "solution", "completion", "label", "labels")
_MOST_IN_A_ROW = 256
_HOLDERS = ("bytes", "base64", "data", "image", "image_url", "source", "path", "url")
# OpenAI's detail is a hint that other servers pass over too.
_HARMLESS = ("type", "index", "text", "detail", "cache_control")


class ImageRules(NamedTuple):
    """For a job whose model has a vision tower."""

    columns: str | None = None
    """As data.images has them."""
    fetches: bool = False
    """Whether a row may name a web address, or a bucket."""
    needs: str = "labels"
    """What the task needs of a row. With labels, a lone text beside an image is its caption."""
    fail_alone: bool = False
    """Whether a bad image fails only its own row."""

    def columns_in(self, row: Row) -> list[str]:
        """Those that hold an image."""
        names = list(map(plain, split_list(self.columns))) or ["image", "images"]
        if not self.columns and os.path.basename(row.file).lower().startswith("metadata."):
            names += ["file_name", "file_names"]
        return [name for name in names if not cells.is_empty(cells.optional(row, name))]


def with_images(row: Row, chat: Chat, rules: ImageRules, columns: list[str]) -> Chat:
    """Each image becomes a bare part of its message, and its source goes into `chat.images`."""
    if len(columns) > 1 and not rules.columns:
        raise JobError(f"{row.place}: both {columns[0]!r} and {columns[1]!r} hold images. Set data.images.")
    listed = [_source(it, row, rules) for name in columns for it in _items(cells.optional(row, name))]
    messages = list(map(_with_own_images, chat.messages))
    if listed and not _open_slots(messages):
        messages = list(map(_with_marks_as_parts, messages))
    if listed and not any(map(is_image_part, _parts(messages))):
        messages = _with_images_first(messages, len(listed))
    if (slots := _open_slots(messages)) != len(listed):
        where = f"the column {columns[0]!r} has {len(listed)}" if columns else "it has no column of images"
        advice = "Give each image one place." if columns else "Name that column with data.images."
        raise JobError(
            f"{row.place}: the chat has places for {slots} of the row's images, and {where}. {advice}"
        )
    for part in (
        it for message in messages if message["role"] == "user" for it in _as_parts(message.get("content"))
    ):
        if isinstance(part, dict) and _LONE_MARK.search(str(part.get("text"))):
            raise JobError(
                f"{row.place}: a message has an image's mark, and the row has no image for it. Write it "
                f"as {_MARK}, and name the column in data.images. If it is only text, set data.ignore=media."
            )
    indices = [it.get("index") for it in _parts(messages) if is_image_part(it) and _held(it) is None]
    if set(map(str, indices)) == set(map(str, range(len(listed)))):
        listed = [listed[int(it)] for it in indices]
    sources, waiting = list[Source](), iter(listed)
    for part in filter(is_image_part, _parts(messages)):
        for name in sorted(it for it in part.keys() - {*_HOLDERS, *_HARMLESS} if part[it] is not None):
            raise JobError(
                f"{row.place}: an image has {name!r}, which would not be used. See data.image_pixels."
            )
        own = _held(part)
        sources.append(next(waiting) if own is None else _source(own, row, rules))
    if not sources:
        return chat
    if len(sources) > _MOST_IN_A_ROW:
        raise JobError(f"{row.place}: the row has over {_MOST_IN_A_ROW} images. Divide it into several.")
    messages = list(map(_with_bare_images, messages))
    return replace(chat, messages=messages, images=tuple(sources), omissions=chat.omissions - {HOLDS_IMAGE})


def refuse_stray_images(row: Row, used: Collection[str], has_images: bool) -> None:
    """A model that can see would otherwise learn or answer blind. A path beside an image may be its name."""
    for name, value in row.cells.items():
        first = value[0] if isinstance(value, list) and value else value
        first = _held(first) if isinstance(first, dict) and first.keys() & {"bytes", "path"} else first
        if plain(name) in used or not isinstance(first, str | bytes):
            continue
        if files.holds_image(first) or (not has_images and _LIKE_A_PATH.fullmatch(str(first))):
            raise JobError(
                f"{row.place}: the column {name!r} seems to hold images, which would not be used. Name it "
                f"in data.images, beside a prompt or a chat. To pass over it, set data.ignore={plain(name)}."
            )


def refuse_stray_prompt(row: Row, used: Collection[str]) -> None:
    """For a row that seems to have only an image."""
    for name, value in row.cells.items():
        if plain(name) in used or plain(name) in _ANSWERS or cells.is_empty(value):
            continue
        if plain(name) in _PROMPTS or isinstance(value, list) or len(str(value).split()) > 2:
            raise JobError(
                f"{row.place}: the model would get only the image. If the column {name!r} goes with it, set "
                f"data.prompt={name}. If not, set data.ignore={plain(name)}."
            )


def _items(cell: Any) -> list[Any]:
    """In a table, a list is a cell of JSON."""
    value = cells.parsed(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    return [it for it in (value if isinstance(value, list) else [value]) if not cells.is_empty(it)]


def _parts(messages: list[Message]) -> list[Any]:
    return [part for it in messages if isinstance(it.get("content"), list) for part in it["content"]]


def _as_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [] if cells.is_empty(content) else [{"type": "text", "text": content}]


def _open_slots(messages: list[Message]) -> int:
    return sum(is_image_part(it) and _held(it) is None for it in _parts(messages))


def _held(value: Any) -> Any:
    """What a part, or a cell of a Parquet file, has inside it. Bytes win over a path."""
    if not isinstance(value, dict):
        return value
    for name in _HOLDERS:
        if not cells.is_empty(inner := value.get(name)):
            if (
                name in ("base64", "data", "bytes")
                and isinstance(inner, str)
                and not files.is_embedded(inner)
            ):
                return f"data:image;base64,{inner}"
            return _held(inner)
    return None


def _source(value: Any, row: Row, rules: ImageRules) -> Source:
    if not isinstance(value := _held(value), str | bytes):
        raise JobError(
            f"{row.place}: an image is a path, a data URL or a file's bytes, and this is {value!r:.80}. "
            "If its column holds no images, name it in data.ignore."
        )
    if isinstance(value, bytes) or files.is_embedded(value := value.strip()):
        return value
    name = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
    if "://" not in name:
        joined = os.path.join(os.path.dirname(row.file), os.path.expanduser(name))
        # A bucket has no .. of its own.
        in_bucket = re.fullmatch(r"(\w+://[^/]+)(/.*)", joined, re.DOTALL)
        return in_bucket[1] + os.path.normpath(in_bucket[2]) if in_bucket else os.path.abspath(joined)
    in_same_bucket = name.split("/")[:3] == row.file.split("/")[:3]
    if not (rules.fetches or in_same_bucket):
        raise JobError(
            f"{row.place}: an image is at an address, and rows may not make the job fetch anything. "
            "If you trust these rows, set data.fetch_images=true."
        )
    return name


def _with_own_images(message: Message) -> Message:
    """Ollama lists a message's images beside its text."""
    if not (own := message.get("images")):
        return message
    parts = [*({"type": "image", "image": it} for it in _items(own)), *_as_parts(message.get("content"))]
    return {name: it for name, it in message.items() if name != "images"} | {"content": parts}


def _with_marks_as_parts(message: Message) -> Message:
    if message["role"] == "assistant" or _MARK not in str(message.get("content")):
        return message
    parts = []
    for part in _as_parts(message["content"]):
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            parts.append(part)
            continue
        first, *others = part["text"].split(_MARK)
        parts += _as_parts(first) + [it for text in others for it in ({"type": "image"}, *_as_parts(text))]
    return message | {"content": parts}


def _with_images_first(messages: list[Message], count: int) -> list[Message]:
    images = [{"type": "image"}] * count
    for at, message in enumerate(messages):
        if message["role"] == "user":
            first = message | {"content": images + _as_parts(message.get("content"))}
            return [*messages[:at], first, *messages[at + 1 :]]
    has_reply = any(it["role"] == "assistant" for it in messages)
    return messages if has_reply else [*messages, {"role": "user", "content": images}]


def _with_bare_images(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [{"type": "image"} if is_image_part(it) else it for it in parts]}
