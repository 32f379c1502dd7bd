"""Reads keys, paths and times as people type them."""

import os
import re
from datetime import UTC, date, datetime, time
from pathlib import Path
from urllib.parse import urlsplit

from sanning_anchor.errors import ConfigurationError, UsageError
from sanning_anchor.formats.times import format_time


def key_bytes(text: str, what: str) -> bytes:
    """32 bytes from hex. An error never quotes the text, which may be a secret."""
    if not isinstance(text, str):
        raise ConfigurationError(f"{what} must be hex text, not {type(text).__name__}")
    digits = "".join(text.split()).strip("\ufeff\"'").lower().removeprefix("0x")
    if not re.fullmatch("[0-9a-f]*", digits):
        raise ConfigurationError(f"{what} must be 64 hex digits, but has other characters")
    if len(digits) != 64:
        raise ConfigurationError(f"{what} must be 64 hex digits, but has {len(digits)}")
    return bytes.fromhex(digits)


def local_path(location: str | os.PathLike[str]) -> Path:
    """The absolute path of a path or `file:` URL, so that a later `chdir` moves nothing."""
    text = os.fspath(location)
    if not text.strip():
        raise ConfigurationError("a path is empty")
    if text[:5].lower() == "file:":
        from urllib.request import url2pathname

        url = urlsplit(text)
        if url.netloc in (".", "..", "~"):
            text = url.netloc + url2pathname(url.path)
        elif url.netloc in ("", "localhost"):
            text = url2pathname(url.path)
        else:
            raise ConfigurationError(f"{text} names a host; a local file is file:///its/path")
    if "\0" in text:
        raise ConfigurationError("a path holds a NUL character")
    return Path(os.path.expanduser(text)).absolute()


def moment(value: str | date, *, end_of_day: bool = False) -> str:
    """A date or time in our format. No offset means UTC; a date is its first or last moment."""
    try:
        parsed = _parse_moment(value.strip().upper()) if isinstance(value, str) else value
        if not isinstance(parsed, datetime):
            parsed = datetime.combine(parsed, time.max if end_of_day else time.min)
        return format_time(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        raise UsageError(
            f"{value!r} is not a date such as 2027-01-31 or a time such as 2027-01-31T09:30+01:00"
        ) from None


def _parse_moment(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return datetime.fromisoformat(re.sub(r"\s*UTC$", "Z", text))


def read_bytes(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return local_path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from None


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        return read_bytes(path, what).decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{what} {path} is not UTF-8 text") from None
