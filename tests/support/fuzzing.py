"""Mutates the header, the index of weights and the manifest.

`python tests/support/fuzzing.py SECONDS` runs it at length.
"""

import contextlib
import json
import random
import struct
import sys
import tempfile
import time
from pathlib import Path

from cpp_driver import sanitized_verdicts
from helpers import members_of

import torch_modcache as modcache
from torch_modcache.options import Options
from torch_modcache.packing.reader import unpack

FORMATS = Path(__file__).parents[1] / "formats"
KEY = FORMATS / "not-secret.key"
MODELS = [FORMATS / "1-model.enc", FORMATS / "4-model.enc"]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    1.5,
    float("nan"),
    "",
    "x",
    "00",
    "F4",
    [],
    [[]],
    [1, 2],
    {},
    {"a": 1},
]


def mutated_json(rng, text):
    """Valid JSON with one part changed, which reaches deeper than changed bytes do."""
    root = [json.loads(text)]
    holder, key = root, 0
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if holder is not root and rng.random() < 0.25:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    return json.dumps(root[0]).encode()


def mutated_bytes(rng, data):
    position, length = rng.randrange(len(data)), rng.randint(1, 8)
    return (
        data[:position]
        + rng.choice([b"", rng.randbytes(length), b"[" * 5000])
        + data[position + rng.choice([0, length]) :]
    )


def mutated(rng, text):
    return mutated_json(rng, text) if rng.random() < 0.7 else mutated_bytes(rng, text)


def with_mutated_header(rng, file):
    terms_length, access_length = struct.unpack_from("<II", file, 12)
    parts = [file[20:][:terms_length], file[20 + terms_length :][:access_length]]
    part = rng.randrange(2)
    parts[part] = mutated(rng, parts[part])
    return (
        file[:12] + struct.pack("<II", *map(len, parts)) + b"".join(parts) + file[20 + terms_length + access_length :]
    )


def with_mutated_member(rng, members):
    changed, part = list(members), rng.choice([0, 0, 1, 3])
    if part == 3:
        (length,) = struct.unpack_from("<Q", members[3])
        text = mutated(rng, members[3][8:][:length])
        changed[3] = struct.pack("<Q", len(text)) + text + members[3][8 + length :]
    else:
        changed[part] = mutated(rng, members[part])
    return changed


def fuzz(seed, rounds):
    """Returns how many inputs were refused. Anything but one of our errors escapes."""
    rng, refused = random.Random(seed), 0
    file, members = (FORMATS / "1-weights.enc").read_bytes(), [members_of(path, KEY) for path in MODELS]

    def header():
        data = with_mutated_header(rng, file)
        modcache.load_encrypted(data, KEY)
        assert data == file

    def member():
        changed = [memoryview(bytearray(one)) for one in with_mutated_member(rng, rng.choice(members))]
        unpack(changed, Options(cache=False), False, b"")

    for _ in range(rounds):
        refused += 1
        with contextlib.suppress(modcache.ModcacheError):
            rng.choice([header, member, member])()
            refused -= 1
    return refused


def fuzz_cpp(seed, rounds):
    """The same for the C++ reader, which dies of anything but one of our errors."""
    rng, lines = random.Random(seed), []
    file, members = (FORMATS / "1-model.enc").read_bytes(), [members_of(path, KEY) for path in MODELS]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            parts = with_mutated_member(rng, rng.choice(members)) if number % 4 else [with_mutated_header(rng, file)]
            lines.append([Path(folder, f"{number}-{position}") for position in range(len(parts))])
            for path, data in zip(lines[-1], parts, strict=True):
                path.write_bytes(data)
        return rounds - sanitized_verdicts(lines, KEY).count("ok")


if __name__ == "__main__":
    deadline, seeds = time.monotonic() + float(sys.argv[1]), 0
    while time.monotonic() < deadline:
        fuzz(seeds := seeds + 1, 1000)
        fuzz_cpp(seeds, 1000)
    print(f"{seeds * 1000} inputs for each reader, and no error but ours")
