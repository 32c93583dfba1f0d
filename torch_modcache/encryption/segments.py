"""Tink's streaming format AES256_GCM_HKDF_1MB, with the segments worked on in parallel."""

import hashlib
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from torch_modcache.encryption.memory import PageMapper
from torch_modcache.encryption.recipients import derive
from torch_modcache.errors import DamagedFileError

SEGMENT_BYTES = 2**20
_TAG_BYTES, _SALT_BYTES, _PREFIX_BYTES = 16, 32, 7
_HEAD_BYTES = 1 + _SALT_BYTES + _PREFIX_BYTES
_PLAIN_BYTES = SEGMENT_BYTES - _TAG_BYTES
# One task takes this many segments. With the threads, it bounds the memory in use at any moment.
_BATCH, _MOST_THREADS = 4, 8

Progress = Callable[[int], object]
# Fills a buffer from an offset. Safe to call from several threads.
ReadInto = Callable[[memoryview, int], None]
# Gives the bytes at an offset and length: a view of them where they lie together, and else the scratch buffer, filled.
Gather = Callable[[int, int, memoryview], memoryview]


class _Segment(NamedTuple):
    nonce: bytes
    plain: slice
    sealed: slice


def sealed_length(length: int) -> int:
    return _HEAD_BYTES + length + _TAG_BYTES * _count(length)


def _count(length: int) -> int:
    return -(-(length + _HEAD_BYTES) // _PLAIN_BYTES)


def _segment(number: int, length: int, head: bytes) -> _Segment:
    # The stream's head takes its room from the first segment.
    start, stop = max(0, number * _PLAIN_BYTES - _HEAD_BYTES), min(length, (number + 1) * _PLAIN_BYTES - _HEAD_BYTES)
    nonce = head[-_PREFIX_BYTES:] + number.to_bytes(4, "big") + bytes([number == _count(length) - 1])
    sealed_start = max(_HEAD_BYTES, number * SEGMENT_BYTES)
    return _Segment(nonce, slice(start, stop), slice(sealed_start, sealed_start + stop - start + _TAG_BYTES))


def _cipher(key: bytes, context: bytes, head: bytes) -> AESGCM:
    return AESGCM(derive(key, context, salt=head[1 : 1 + _SALT_BYTES]))


def encrypt(
    key: bytes,
    context: bytes,
    length: int,
    gather: Gather,
    output: memoryview,
    hashed: bool = False,
    before: Callable[[int, int], None] = lambda start, stop: None,
    after: Callable[[int, int], None] = lambda start, stop: None,
) -> bytes:
    """Fills `output`. `before` and `after` are told each range of it. Returns the stream's hashes if `hashed`."""
    head = bytes([_HEAD_BYTES]) + secrets.token_bytes(_SALT_BYTES + _PREFIX_BYTES)
    output[:_HEAD_BYTES] = head
    cipher = _cipher(key, context, head)

    def work(numbers: range, scratch: memoryview) -> bytes:
        segments, hashes = [_segment(number, length, head) for number in numbers], b""
        span = segments[0].sealed.start, segments[-1].sealed.stop
        before(*span)
        for nonce, plain, sealed in segments:
            # Released at once, or a traceback would keep the mapping from closing.
            with output[sealed] as target:
                cipher.encrypt_into(nonce, gather(plain.start, plain.stop - plain.start, scratch), None, target)
                hashes += hashlib.sha256(target).digest() if hashed else b""
        after(*span)
        return hashes

    return hashlib.sha256(head).digest() + _in_parallel(work, _count(length))


def decrypt(
    key: bytes,
    context: bytes,
    length: int,
    read_into: ReadInto,
    output: memoryview | None,
    hashed: bool = False,
    progress: Progress | None = None,
) -> bytes:
    """Fills `output`, or only checks if it is None. Returns the stream's hashes if `hashed`."""
    read_into(head_view := memoryview(bytearray(_HEAD_BYTES)), 0)
    head = bytes(head_view)
    if head[0] != _HEAD_BYTES:
        raise DamagedFileError("the file's contents are damaged at their start")
    cipher, pages = _cipher(key, context, head), PageMapper()

    def work(numbers: range, scratch: memoryview) -> bytes:
        hashes = b""
        if output is not None:
            pages.map(output[numbers.start * SEGMENT_BYTES : numbers.stop * SEGMENT_BYTES])
        discard = memoryview(bytearray(0 if output is not None else min(length, _PLAIN_BYTES)))
        for number in numbers:
            nonce, plain, sealed = _segment(number, length, head)
            # A private copy: a mapped file could shrink, or change between the check and the use.
            read_into(data := scratch[: sealed.stop - sealed.start], sealed.start)
            hashes += hashlib.sha256(data).digest() if hashed else b""
            try:
                cipher.decrypt_into(
                    nonce, data, None, discard[: plain.stop - plain.start] if output is None else output[plain]
                )
            except InvalidTag:
                raise DamagedFileError(f"the file's contents are damaged, in segment {number}") from None
            if progress:
                progress(len(data))
        return hashes

    return hashlib.sha256(head).digest() + _in_parallel(work, _count(length))


def _in_parallel(work: Callable[[range, memoryview], bytes], count: int) -> bytes:
    batches = [range(start, min(start + _BATCH, count)) for start in range(0, count, _BATCH)]
    spare: list[memoryview] = []

    def run(numbers: range) -> bytes:
        try:
            scratch = spare.pop()
        except IndexError:
            scratch = memoryview(bytearray(SEGMENT_BYTES))
        try:
            return work(numbers, scratch)
        finally:
            spare.append(scratch)

    if len(batches) == 1:
        return run(batches[0])
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "modcache crypto")
    try:
        return b"".join(pool.map(run, batches))
    finally:
        pool.shutdown(cancel_futures=True)
