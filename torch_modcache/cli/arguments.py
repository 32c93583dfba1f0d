"""What several commands take: keys, times, and files that may be pipes."""

import argparse
import contextlib
import getpass
import os
import re
import shutil
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import humanfriendly

from torch_modcache.encryption.keys import KEY_VARIABLE, Passphrase
from torch_modcache.errors import ModcacheError

STANDARD = Path("-")


def add_keys(parser: argparse.ArgumentParser, prefix: str, about: str) -> None:
    default = "" if prefix else f" (default: ${KEY_VARIABLE})"
    parser.add_argument(f"--{prefix}key-file", type=Path, action="append", metavar="FILE", help=about + default)
    parser.add_argument(
        f"--{prefix}passphrase", action="store_true", help="ask for a passphrase, or read it from a pipe"
    )


def keys(files: list[Path] | None, asks: bool, new: bool) -> list[Any] | None:
    found: list[Any] = list(files or ())
    if asks:
        if (line := _line("New passphrase: " if new else "Passphrase: ")) is None:
            raise ModcacheError("no passphrase was given")
        text = _cleaned(line)
        if (
            new
            and (again := _line("Once more: ")) is not None
            and _cleaned(again) not in (text, "" if _is_piped() else text)
        ):
            raise ModcacheError("the passphrases differ")
        # Earlier releases kept a carriage return, and their files still open.
        found += map(Passphrase, dict.fromkeys([text] if new else [text, line]))
    return found or None


def _line(prompt: str) -> str | None:
    if _is_piped():
        try:
            line = sys.stdin.buffer.readline().decode()
        except UnicodeDecodeError:
            raise ModcacheError("the piped passphrase is not UTF-8") from None
        return line.removesuffix("\n") if line else None
    try:
        with warnings.catch_warnings(action="ignore", category=getpass.GetPassWarning):
            return getpass.getpass(prompt)
    except EOFError:
        return None


def _cleaned(line: str) -> str:
    return line.removeprefix("\ufeff").removesuffix("\r")


def _is_piped() -> bool:
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except OSError:
        return False


def add_expiry(parser: argparse.ArgumentParser, required: bool) -> None:
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--expires", metavar="DATE", help="such as 2027-12-31, which lasts to that day's end in UTC")
    group.add_argument("--expires-in", metavar="TIME", help="such as 3600, 90m, 12h, 30d or 1y")


def expiry(options: argparse.Namespace) -> Any:
    """As the argument `expires` takes it."""
    if (text := options.expires_in) is None:
        return options.expires
    if re.fullmatch(r"[\d.]+\s*M", text.strip()):
        raise ModcacheError(f"{text!r} could mean minutes or months; write 6m for minutes, or give days or --expires")
    if re.fullmatch(r"20\d\d-?[01]\d-?[0-3]\d", text.strip()):
        raise ModcacheError(f"{text!r} looks like a date; give that to --expires, or end a number of seconds with s")
    try:
        if years := re.fullmatch(r"([\d.]+)\s*(y|years?)", text.strip().lower()):
            start, whole = datetime.now(UTC), int(float(years[1]))
            first_of_the_month = start.replace(year=start.year + whole, day=1)  # February 29 goes on to March 1
            return first_of_the_month + timedelta(start.day - 1 + 365 * (float(years[1]) - whole))
        return timedelta(seconds=humanfriendly.parse_timespan(text))
    except (humanfriendly.InvalidTimespan, ValueError, OverflowError):
        raise ModcacheError(f"{text!r} is not a time; write one like 3600, 12h or 30d") from None


def _is_stream(path: Path) -> bool:
    return path == STANDARD or (path.exists() and not (path.is_file() or path.is_dir()))


def source_of(options: argparse.Namespace) -> Path | bytes:
    """A pipe can be read only once, so it is read into memory."""
    path: Path = options.path
    if path == STANDARD and any(getattr(options, name, False) for name in ("passphrase", "new_passphrase")):
        raise ModcacheError("standard input cannot carry both the file and a passphrase; use a key file")
    return path if not _is_stream(path) else sys.stdin.buffer.read() if path == STANDARD else path.read_bytes()


@contextlib.contextmanager
def destination(path: Path) -> Iterator[Path]:
    """A file to write. For a pipe it is a temporary one, and what is printed meanwhile goes to standard error."""
    if not _is_stream(path):
        yield path
        return
    with contextlib.nullcontext(sys.stdout.buffer) if path == STANDARD else path.open("wb") as stream:
        if stream.isatty():
            raise ModcacheError("the output would go to the terminal; name a file, or redirect it")
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            yield Path(folder, "output")
            with Path(folder, "output").open("rb") as file:
                shutil.copyfileobj(file, stream)
        stream.flush()
