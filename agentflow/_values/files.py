"""Images, PDFs and sound. In a message each is a content part of Chat Completions, which holds its data or its URL."""

from __future__ import annotations

import base64
import mimetypes
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import core_schema

from .errors import ConfigError
from .messages import Message

LARGEST_FILE = 20_000_000
PART_TYPES = ("image_url", "file", "input_audio")
FILES = "files"
"""The key under which a tool's result holds its files."""

_PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    _PDF: rb"%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/ogg": rb"OggS\0",
    "audio/flac": rb"fLaC",
}
_ALIASES = {"image/jpg": "image/jpeg", "audio/mpeg": "audio/mp3", "audio/x-wav": "audio/wav", "audio/wave": "audio/wav"}
_BY_SUFFIX = {f".{kind.partition('/')[2]}": kind for kind in _SIGNATURES} | {".jpg": "image/jpeg"}
_KINDS = "a PNG, JPEG, GIF or WebP image, a PDF, or WAV, MP3, Ogg or FLAC sound"
_WEB = re.compile(r"https?://[^\s/]", re.IGNORECASE)


class File(dict[str, Any]):
    """An image, a PDF or sound of at most 20 MB, for a message that is a list or for a tool's result.

    `source` is a path, bytes, a data URL or a web URL. A path is read at once. A web URL is never fetched: the provider
    is given it. `media_type` is needed only where neither the data nor the URL's ending shows it.

    The types are PNG, JPEG, GIF, WebP, PDF, WAV, MP3, Ogg and FLAC. In a tool's result, a Pillow image, a file's bytes,
    a data URL and 2,000 characters or more of a file's base64 count as files too, up to 20 of them.
    """

    def __init__(
        self, source: str | os.PathLike[str] | bytes, /, *, media_type: str | None = None, name: str | None = None
    ) -> None:
        if isinstance(source, str) and _WEB.match(source):
            super().__init__(_part_for_url(source, media_type, name))
            return
        if isinstance(source, str) and source.startswith("data:"):
            data, stated = _decoded(source)
            media_type = media_type or media_type_of(data) or stated
        elif isinstance(source, str | os.PathLike):
            data = _read(Path(source))
            name = name or Path(source).name
        elif isinstance(source, bytes | bytearray):
            data = source
        else:
            raise ConfigError(f"A File is made from a path, bytes or a URL, not from a {type(source).__name__}.")
        super().__init__(_part_for_data(data, media_type, name))

    @property
    def url(self) -> str:
        """Its web URL, or else its data URL."""
        return _url_of(self)

    @property
    def name(self) -> str | None:
        """A PDF's name, which the model is told."""
        name: str | None = self[self["type"]].get("filename")
        return name

    @property
    def data(self) -> bytes | None:
        """None for a web URL."""
        url = self.url
        return _decoded(url)[0] if url.startswith("data:") else None

    @property
    def media_type(self) -> str:
        """Such as "image/png". An image at a URL with no known ending has "image/*"."""
        url = self.url
        if url.startswith("data:"):
            return url[len("data:") : url.index(";")]
        return named_type(self.name or urlsplit(url).path) or "image/*"

    def __repr__(self) -> str:
        return f"<File {self.media_type}>"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        as_json = core_schema.union_schema([core_schema.str_schema(), core_schema.dict_schema()])
        return core_schema.no_info_plain_validator_function(file_from, json_schema_input_schema=as_json)


def file_from(value: Any) -> File:
    """The file in a content part or at a URL, which anyone may have written. Nothing is opened or fetched."""
    if isinstance(value, File):
        return value
    url, media_type, name = value, None, None
    if is_file_part(value):
        url = _url_of(value)
        details = value[value["type"]]
        if isinstance(details, dict) and isinstance(details.get("filename"), str):
            name = details["filename"]
        if _WEB.match(url) and value["type"] == "image_url":
            media_type = "image/jpeg"  # The part for any image at a URL is the same.
    if not (isinstance(url, str) and (url.startswith("data:") or _WEB.match(url))):
        raise ConfigError("A file from outside the program must be a data URL or a web URL. A path is not opened.")
    return File(url, media_type=media_type, name=name)


def is_file_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in PART_TYPES and value["type"] in value


def parts_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts that are files, in a message's content and in its tools' results."""
    holders = [message.get("content"), message.get(FILES)]
    holders += [result.get(FILES) for result in message.get("tool_responses") or () if isinstance(result, dict)]
    return [part for parts in holders if isinstance(parts, list) for part in parts if is_file_part(part)]


def files_in(message: dict[str, Any]) -> list[File]:
    """A message's files, without those parts that hold no valid one."""
    files = []
    for part in parts_in(message):
        with suppress(ConfigError):
            files.append(file_from(part))
    return files


def as_message(message: Any) -> Message:
    if isinstance(message, str):
        return {"content": message}
    message = with_parts(message)
    return message if isinstance(message, dict) else dict(message)


def with_parts(message: Any) -> Any:
    """A list or a `File` as a message of plain content parts. Any other message stays as it is."""
    if isinstance(message, File):
        message = [message]
    if isinstance(message, list):
        return {"content": content_of(message)}
    if isinstance(message, dict):
        content = message.get("content")
        if isinstance(content, File) or (type(content) is list and any(isinstance(part, File) for part in content)):
            return message | with_parts(content)
    return message


def content_of(items: list[Any]) -> list[Any]:
    """Texts and files as plain content parts."""
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    for part in parts:
        if not isinstance(part, dict):
            raise ConfigError(
                f"A message that is a list holds texts, agentflow.File and content parts, not a {type(part).__name__}."
            )
    return [dict(part) for part in parts]


def media_type_of(data: bytes | bytearray) -> str | None:
    """What the first bytes show."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _url_of(part: dict[str, Any]) -> str:
    details = part[part["type"]]
    if not isinstance(details, dict):
        return str(details)
    if part["type"] == "input_audio":
        return f"data:audio/{details.get('format')};base64,{details.get('data')}"
    return str(details.get("url") or details.get("file_data") or details.get("file_url"))


def _part_for_data(data: bytes | bytearray, media_type: str | None, name: str | None) -> dict[str, Any]:
    _check_size(len(data))
    if not data:
        raise ConfigError("This file is empty.")
    media_type = _checked(media_type or media_type_of(data))
    kind, _, subtype = media_type.partition("/")
    encoded = base64.b64encode(data).decode()
    if kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": subtype}}
    url = f"data:{media_type};base64,{encoded}"
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": name or "file.pdf", "file_data": url}}


def _part_for_url(url: str, media_type: str | None, name: str | None) -> dict[str, Any]:
    try:
        name = name or PurePosixPath(urlsplit(url).path).name or "file"
    except ValueError:
        raise ConfigError("This file's URL is not valid.") from None
    media_type = media_type or named_type(name)
    if media_type is None:
        raise ConfigError("This URL's ending does not show what the file is. Give the File a `media_type`.")
    media_type = _checked(media_type)
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    if named_type(name) != media_type:  # The part has no other place for the type.
        name += f".{media_type.partition('/')[2]}"
    return {"type": "file", "file": {"filename": name, "file_url": url}}


def named_type(name: str) -> str | None:
    suffix = PurePosixPath(name).suffix.lower()
    return _BY_SUFFIX.get(suffix) or mimetypes.types_map.get(suffix)


def _checked(media_type: str | None) -> str:
    plain = str(media_type).partition(";")[0].strip().lower()
    plain = _ALIASES.get(plain, plain)
    if plain not in _SIGNATURES and not re.fullmatch(r"audio/[a-z0-9-]{1,20}", plain):
        found = f"is {plain[:80]!r}" if media_type else "is none of these"
        raise ConfigError(f"A File is {_KINDS}, and this one {found}.")
    return plain


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise ConfigError(f"A File may have at most {LARGEST_FILE // 10**6} MB, and this one has {size:,} bytes.")


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # A pipe or a device might never end.
            raise ConfigError(f"There is no file at {str(path)!r:.200}.")
        _check_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"The file {str(path)!r:.200} cannot be read: {error.strerror}.") from None


def _decoded(url: str) -> tuple[bytes, str]:
    """A data URL's bytes, and the type that it states."""
    head = re.match(r"data:([^,]{0,200});base64,", url)
    if head is not None:
        _check_size((len(url) - head.end()) * 3 // 4 - url[-2:].count("="))
        with suppress(ValueError):
            return base64.b64decode(url[head.end() :], validate=True), head[1]
    raise ConfigError("This data URL does not hold valid base64.")
