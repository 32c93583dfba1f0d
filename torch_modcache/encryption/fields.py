"""Reads the JSON in a file as strictly as it was written."""

import json
from typing import Any

from torch_modcache.errors import DamagedFileError


def parse_object(data: bytes | memoryview, what: str) -> dict[str, Any]:
    try:
        value = json.loads(bytes(data).decode(), parse_constant=int)  # int refuses NaN, which is not JSON
    except (ValueError, RecursionError):
        raise DamagedFileError(f"the file's {what} cannot be read") from None
    return as_object(value, what)


def as_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DamagedFileError(f"the file's {what} is malformed")
    return value


def as_list(value: Any, what: str, least: int, most: int) -> list[Any]:
    if not isinstance(value, list) or not least <= len(value) <= most:
        raise DamagedFileError(f"the file's {what} should be a list of {least} to {most}")
    return value


def as_integer(value: Any, what: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise DamagedFileError(f"the file's {what} should be a whole number from {least} to {most}")
    return value


def as_bytes(value: Any, what: str, length: int) -> bytes:
    if not isinstance(value, str) or len(value) != 2 * length or value.strip("0123456789abcdef"):
        raise DamagedFileError(f"the file's {what} should be {length} bytes in hex")
    return bytes.fromhex(value)
