"""Mutates the header, the index of weights and the manifest. `python tests/fuzzing.py SECONDS` runs it at length."""

import contextlib
import json
import random
import struct
import sys
import time
from pathlib import Path

import torch_modcache as modcache
from torch_modcache.encryption import container
from torch_modcache.encryption.tensors import views_of
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.packing.reader import unpack

FORMATS = Path(__file__).parent / "formats"
KEY = FORMATS / "not-secret.key"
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


def fuzz(seed, rounds):
    """Returns how many inputs were refused. Anything but one of our errors escapes."""
    rng, refused = random.Random(seed), 0
    file = (FORMATS / "1-weights.enc").read_bytes()
    terms_length, access_length = struct.unpack_from("<II", file, 12)
    parts = file[20:][:terms_length], file[20 + terms_length :][:access_length]
    with container.opening(FORMATS / "1-model.enc", KEY) as opened:
        members = list(map(bytes, opened.decrypt()))
    (index_length,) = struct.unpack_from("<Q", members[3])

    def header():
        changed = list(parts)
        part = rng.randrange(2)
        changed[part] = mutated(rng, parts[part])
        data = (
            file[:12] + struct.pack("<II", *map(len, changed)) + b"".join(changed) + file[20 + sum(map(len, parts)) :]
        )
        modcache.load_encrypted(data, KEY)
        assert data == file

    def index():
        text = mutated(rng, members[3][8:][:index_length])
        views_of(memoryview(bytearray(struct.pack("<Q", len(text)) + text + members[3][8 + index_length :])))

    def manifest():
        changed = list(members)
        part = rng.randrange(2)
        changed[part] = mutated(rng, members[part])
        unpack([memoryview(bytearray(member)) for member in changed], Options(cache=False), False, b"")

    for _ in range(rounds):
        refused += 1
        with contextlib.suppress(modcache.ModcacheError):
            rng.choice([header, index, manifest])()
            refused -= 1
    return refused


if __name__ == "__main__":
    deadline, seeds = time.monotonic() + float(sys.argv[1]), 0
    while time.monotonic() < deadline:
        fuzz(seeds := seeds + 1, 1000)
    print(f"{seeds * 1000} inputs, and no error but ours")
