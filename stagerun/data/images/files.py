"""Gets an image's bytes from a path, an address or the row itself, and decodes them."""

import base64
import binascii
import contextlib
import errno
import hashlib
import io
import os
import re
import warnings
from typing import Any

from stagerun.common.errors import JobError
from stagerun.storage.places import place

MOST_BYTES, MOST_PIXELS = 2**26, 120_000_000
_FETCH_SECONDS = 30
# Pillow would hand some other formats to programs such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# A data URL, or the base64 of a PNG, JPEG, GIF or WebP file.
_EMBEDDED = re.compile(r"(?:data:[\w/+.-]*;base64,|(?=(?:iVBORw0K|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{40}))")
_EMBEDDED_WHOLE = re.compile(_EMBEDDED.pattern + r"[A-Za-z0-9+/=\r\n]+")
_WEB = re.compile(r"https?://", re.IGNORECASE)

Source = str | bytes
"""An absolute path, a URL, base64 text, or a file's bytes."""
Stamp = list[Any] | None
"""It changes when its file does. A missing file has None."""


class BadImage(JobError):
    """In inference it fails only its own row."""


def is_embedded(source: Source) -> bool:
    return isinstance(source, bytes) or bool(_EMBEDDED.match(source))


def holds_image(value: Source) -> bool:
    """Whether a cell of unknown meaning is an embedded image."""
    text = base64.b64encode(value[:60]).decode() if isinstance(value, bytes) else value
    return is_embedded(text) and not re.match(r"data:(?!image)", text)


def is_on_web(source: Source) -> bool:
    return isinstance(source, str) and bool(_WEB.match(source))


def is_file(source: Source) -> bool:
    """On a disk or in a bucket."""
    return not (is_embedded(source) or is_on_web(source))


def stamp_of(name: str) -> Stamp:
    try:
        stat: Any = place(name).stat()
    except (OSError, ValueError) as error:
        if not (_is_absent(error) or isinstance(error, PermissionError)):
            raise
        return None
    return [stat.st_size, stat.etag] if hasattr(stat, "etag") else [stat.st_size, stat.st_ctime_ns]


def bytes_of(source: Source) -> bytes:
    if isinstance(source, bytes):
        content = source
    elif found := _EMBEDDED.match(source):
        try:
            content = base64.b64decode(source[found.end() :] + "==")
        except (binascii.Error, ValueError):
            raise BadImage("an image's base64 is malformed.") from None
    else:
        content = _fetched(source) if is_on_web(source) else _read(source)
    _require_small(len(content), source)
    return content


def missing(name: str) -> BadImage:
    return BadImage(f"{_named(name)} is missing. A relative path starts at the data file.")


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def decoded(content: bytes | memoryview, source: Source = b"") -> Any:
    """A Pillow image in RGB, turned as its EXIF tag says, and white where it was transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            picture.load()
            # It turns the picture first, and may then fail to rewrite a camera's malformed tags.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(picture, in_place=True)
    except Image.DecompressionBombError:
        raise BadImage(f"{_named(source)} has over {MOST_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise BadImage(f"{_named(source)} is no {', '.join(_FORMATS[:-1])} or PPM file.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"{_named(source)} is damaged: {error}.") from None
    if picture.mode == "F" or (picture.mode.startswith("I") and picture.getextrema()[1] > 255):
        # Pillow would clip its values, and only the user knows their range.
        raise BadImage(f"{_named(source)} has more than 8 bits for a pixel. Scale it to 8 bits.")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def as_text(source: Source) -> str:
    """For a JSON file."""
    if isinstance(source, str):
        return source
    return f"data:application/octet-stream;base64,{base64.b64encode(source).decode()}"


def without_bytes(value: Any) -> Any:
    """A row's cells, with a short digest in place of each embedded image."""
    if isinstance(value, bytes):
        return f"<image {digest_of(value)[:16]}>"
    if isinstance(value, str):
        return _EMBEDDED_WHOLE.sub(lambda found: without_bytes(found[0].encode()), value)
    if isinstance(value, dict):
        return {name: without_bytes(it) for name, it in value.items()}
    return list(map(without_bytes, value)) if isinstance(value, list) else value


def _named(source: Source) -> str:
    return "an embedded image" if is_embedded(source) else f"the image {source!s:.300}"


def _require_small(size: int, source: Source) -> None:
    if size > MOST_BYTES:
        raise BadImage(f"{_named(source)} has over {MOST_BYTES // 2**20} MB. Scale it down.")


def _read(name: str) -> bytes:
    file = place(name)
    try:
        # A pipe or a device could be read for ever.
        if os.path.exists(name) and not os.path.isfile(name):
            raise BadImage(f"{_named(name)} is no file.")
        _require_small(file.stat().st_size, name)
        return file.read_bytes()
    except PermissionError as error:
        raise BadImage(f"{_named(name)} cannot be read: {error.strerror}.") from None
    except (OSError, ValueError) as error:
        if not _is_absent(error):
            raise
        raise missing(name) from None


def _is_absent(error: Exception) -> bool:
    """Any other failure may pass, and so must not be recorded as the row's."""
    return not isinstance(error, OSError) or error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


def _fetched(address: str) -> bytes:
    import urllib3

    retries = urllib3.Retry(3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
    try:
        with urllib3.request(
            "GET", address, preload_content=False, timeout=_FETCH_SECONDS, retries=retries
        ) as response:
            if response.status != 200:
                raise BadImage(f"{_named(address)} cannot be fetched: HTTP status {response.status}.")
            return response.read(MOST_BYTES + 1)
    except urllib3.exceptions.HTTPError as error:
        raise BadImage(f"{_named(address)} cannot be fetched: {type(error).__name__}.") from None
