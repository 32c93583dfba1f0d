"""One set of good and bad files, on each of which the Python and C++ readers must agree."""

import json
import random
import time

import pytest
from cpp_driver import CppError, Driver, sanitized_verdicts
from fuzzing import FORMATS, KEY, fuzz_cpp, with_mutated_header
from helpers import members_of, repack

import torch_modcache as modcache

pytestmark = pytest.mark.cpp

MODEL, TRUSTED = FORMATS / "1-model.enc", FORMATS / "not-secret-vendor.pub"
MIB = 2**20


def python_verdict(path, trusted):
    try:
        modcache.load(path, KEY, trusted=trusted)
    except modcache.ModcacheError as error:
        return type(error).__name__
    return "ok"


def verdicts(folder, files, trusted=None):
    paths = [folder / f"{number}.enc" for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    ours = [python_verdict(path, trusted) for path in paths]
    assert sanitized_verdicts([[path] for path in paths], KEY, *filter(None, [trusted])) == ours
    return ours


def test_changed_bytes_and_mutated_headers(tmp_path):
    data, rng = MODEL.read_bytes(), random.Random(0)
    files = [with_mutated_header(rng, data) for _ in range(600)]
    for position in [*range(200), *range(200, len(data), 13)]:
        head, tail = data[:position], data[position + 1 :]
        files += [head + bytes([data[position] ^ 1 << position % 8]) + tail, head, head + tail]
    found = verdicts(tmp_path, [data, *(file for file in files if file != data), data + b"\0"], TRUSTED)
    assert found[0] == "ok" and "ok" not in found[1:]
    assert set(found) >= {"DamagedFileError", "UnsupportedFileError", "WrongKeyError", "SignatureError", "ExpiredError"}


def test_keys_dates_and_signatures(tmp_path):
    vendor, other = modcache.SigningKey.generate(), modcache.generate_key()
    vendor.public_key().save(tmp_path / "vendor.pub")
    files = {
        repack(MODEL, KEY, [other, modcache.Passphrase("x"), KEY], 3600, vendor): ("ok", "ok"),
        repack(MODEL, KEY): ("ok", "SignatureError"),
        MODEL.read_bytes(): ("ok", "SignatureError"),
        repack(MODEL, KEY, other, sign=vendor): ("WrongKeyError",) * 2,
        repack(MODEL, KEY, other, 0.001): ("ExpiredError",) * 2,
        (FORMATS / "1-weights.enc").read_bytes(): ("UnsupportedFileError",) * 2,
    }
    time.sleep(0.01)
    untrusting, trusting = verdicts(tmp_path, files), verdicts(tmp_path, files, tmp_path / "vendor.pub")
    assert list(zip(untrusting, trusting, strict=True)) == list(files.values())


def test_members_around_a_segments_edge_and_moved_segments(tmp_path):
    edge = MIB - 56
    sizes = [0, 2**17, edge - 1, edge, edge + 1, edge + MIB - 16, 20 * MIB]
    vendor = modcache.SigningKey.generate()
    vendor.public_key().save(tmp_path / "vendor.pub")
    files = [repack(MODEL, KEY, sign=vendor, padding=size) for size in sizes]
    start = len(files[-1]) - 10 * MIB
    files.append(
        files[-1][:start] + files[-1][start + MIB :][:MIB] + files[-1][start:][:MIB] + files[-1][start + 2 * MIB :]
    )
    for trusted in (None, tmp_path / "vendor.pub"):
        assert verdicts(tmp_path, files, trusted) == ["ok"] * len(sizes) + ["DamagedFileError"]


def test_manifests_that_do_not_add_up(tmp_path):
    manifest, graphs = map(json.loads, members_of(MODEL, KEY)[:2])
    plan, graph = ("entries", 0, "plan"), manifest["entries"][0]["plan"]["steps"][0][1]
    changes = [
        ("manifest", "entries", []),
        ("manifest", "entries", 0, "state", []),
        ("manifest", "entries", 0, "state", 0, "absent"),
        ("manifest", "layouts", "0", 0, "float64"),
        ("manifest", "layouts", "0", 2, 0, 10**6),
        ("manifest", "layouts", "0", 3, 0, -1),
        ("manifest", "code", 0, "stop", 10**9),
        ("manifest", *plan, "steps", 0, 1, "absent"),
        ("manifest", *plan, "steps", 0, 4, 0, 99),
        ("manifest", *plan, "steps", 0, 5, [0]),
        ("manifest", *plan, "steps", 0, 6, ["unknown"]),
        ("manifest", *plan, "outputs", 0, 0, 99),
        ("manifest", *plan, "updates", [[0, 99]]),
        ("graphs", graph, "outputs", [99]),
        ("graphs", graph, "nodes", 0, 1, 0, {"value": 99}),
        ("manifest", "version", 5),
    ]

    def setting(*path):
        def edit(manifest, graphs):
            holder = {"manifest": manifest, "graphs": graphs}
            for key in path[:-2]:
                holder = holder[key]
            holder[path[-2]] = path[-1]

        return edit

    assert graph in graphs
    found = verdicts(tmp_path, [repack(MODEL, KEY, edit=setting(*change)) for change in changes])
    assert found == ["DamagedFileError"] * (len(changes) - 1) + ["UnsupportedFileError"]


def test_mutated_members_give_only_our_errors():
    assert 500 < fuzz_cpp(seed=0, rounds=1000) < 1000


def test_key_files_and_what_their_errors_say(tmp_path):
    text, key = KEY.read_text().strip(), tmp_path / "key"
    (tmp_path / "passphrase.enc").write_bytes(repack(MODEL, KEY, modcache.Passphrase("x")))
    with Driver(env={"TORCH_MODCACHE_KEY": text}) as driver:
        assert driver.load(MODEL, None)["signatures"]
        for saved in (f"{text}\r\n", f"\ufeff {text} \n\n"):
            key.write_text(saved)
            assert driver.load(MODEL, key, from_bytes=True, trusted=[TRUSTED])["signatures"]
        key.write_text(text[:20] + ("1" if text[20] == "0" else "0") + text[21:])
        for path, given, message in [
            (MODEL, key, "WrongKeyError.*copied wrongly"),
            (MODEL, TRUSTED, "WrongKeyError.*starts with modcache-key-"),
            (MODEL, text, "WrongKeyError.*where a path belongs"),
            (text, KEY, "where a path belongs"),
            (tmp_path / "absent", KEY, "absent: No such file"),
            (MODEL, FORMATS / "not-secret-customer.key", "WrongKeyError.*does not open this file"),
            (tmp_path / "passphrase.enc", KEY, "WrongKeyError.*rekey"),
        ]:
            with pytest.raises(CppError, match=message) as caught:
                driver.load(path, given)
            assert text[30:50] not in str(caught.value)
