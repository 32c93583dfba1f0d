"""Damaged and foreign files, and the stored files of each format version."""

import io
import json
import struct

import pytest
import torch
from fuzzing import FORMATS, KEY, fuzz

import torch_modcache as modcache
from torch_modcache.encryption import container, recipients

MIB = 2**20
NAMED = (modcache.DamagedFileError, modcache.WrongKeyError, modcache.ExpiredError)


def test_files_of_format_1_open():
    trusted = FORMATS / "not-secret-vendor.pub"
    for key in (KEY, modcache.Passphrase("not secret"), FORMATS / "not-secret-customer.key"):
        state = modcache.load_encrypted(FORMATS / "1-weights.enc", key, trusted=trusted)
        assert state["weight"].tolist() == [[0, 1, 2], [3, 4, 5]] and state["tied"] is state["weight"]
        assert state["step"].dtype == torch.int64 and state["step"] == 7


@pytest.mark.filterwarnings("ignore:the packed code does not fit", "ignore:.*has no TorchScript")
def test_packed_model_of_format_1_runs():
    run = modcache.load(FORMATS / "1-model.enc", KEY, trusted=FORMATS / "not-secret-vendor.pub")
    for rows in (2, 5):
        result = run(torch.ones(rows, 3), scale=2)
        assert result["scores"].tolist() == [[6, 24]] * rows and result["rows"] == rows


def test_every_flipped_cut_or_added_byte():
    data = (FORMATS / "1-weights.enc").read_bytes()
    key = modcache.Key.from_text(KEY.read_text())
    for position in range(len(data)):
        head, byte, tail = data[:position], data[position], data[position + 1 :]
        for bad in (
            head + bytes([byte ^ (1 << position % 8)]) + tail,
            head,
            head + tail,
            data[: position + 1] + b"0" + tail,
        ):
            with pytest.raises(NAMED):
                modcache.load_encrypted(bad, key)


def test_segments_reordered_or_taken_from_another_file(tmp_path):
    key, files = modcache.generate_key(), []
    for _ in range(2):
        modcache.save_encrypted({"x": torch.zeros(MIB)}, tmp_path / "file", key)
        files.append((tmp_path / "file").read_bytes())
    with container.opening(files[0], key) as opened:
        start = len(opened.header.data)
    ours, theirs = ([data[:start], *(data[n : n + MIB] for n in range(start, len(data), MIB))] for data in files)
    for parts in ([*ours[:2], ours[3], ours[2], *ours[4:]], [*ours[:2], theirs[2], *ours[3:]], [theirs[0], *ours[1:]]):
        with pytest.raises(modcache.DamagedFileError, match="segment"):
            modcache.load_encrypted(b"".join(parts), key)


def test_files_of_another_kind_or_a_newer_format():
    torch.save({}, checkpoint := io.BytesIO())
    weights = (FORMATS / "1-weights.enc").read_bytes()
    for data, message in [
        (b"", "empty"),
        (checkpoint.getvalue(), "not encrypted"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (weights[:8] + b"\x02" + weights[9:], "format 2.*upgrade"),
        (FORMATS / "1-model.enc", "open it with load"),
    ]:
        with pytest.raises(modcache.UnsupportedFileError, match=message):
            modcache.load_encrypted(data, KEY)
    with pytest.raises(modcache.UnsupportedFileError, match="load_encrypted"):
        modcache.load(weights, KEY)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda terms, access: terms.update(lengths=[2**40]), "should have"),
        (lambda terms, access: terms.update(lengths=[2**50]), "length should be"),
        (lambda terms, access: access["recipients"][1].update(memory_kib=2**30), "memory_kib"),
        (lambda terms, access: access["recipients"][1].update(iterations=10**6), "iterations"),
        (lambda terms, access: access.update(recipients=access["recipients"][:1] * 1025), "1 to 1024"),
        (lambda terms, access: access.update(recipients=access["recipients"][1:2] * 5), "4 passphrases"),
        (lambda terms, access: access.update(padding="x" * MIB), "header claims"),
    ],
)
def test_caps_are_checked_before_any_costly_work(change, message, monkeypatch):
    monkeypatch.setattr(container, "private_buffer", None)
    monkeypatch.setattr(recipients, "Argon2id", None)
    data = (FORMATS / "1-weights.enc").read_bytes()
    first, second = struct.unpack_from("<II", data, 12)
    parts = json.loads(data[20:][:first]), json.loads(data[20 + first :][:second])
    change(*parts)
    texts = [json.dumps(part).encode() for part in parts]
    bad = data[:12] + struct.pack("<II", *map(len, texts)) + b"".join(texts) + data[20 + first + second :]
    with pytest.raises(modcache.DamagedFileError, match=message):
        modcache.load_encrypted(bad, modcache.Passphrase("not secret"))


@pytest.mark.slow
def test_mutated_headers_indexes_and_manifests_give_only_our_errors():
    assert fuzz(seed=0, rounds=1500) > 750
