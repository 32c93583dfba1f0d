"""Weights through the encrypted container and back."""

import errno
import io
import os
import resource
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import tink
import torch
from helpers import Forward, check, mlp, stack, wrap
from tink import cleartext_keyset_handle, streaming_aead
from tink.proto import aes_gcm_hkdf_streaming_pb2, common_pb2, tink_pb2
from torch import nn

import torch_modcache as modcache
from torch_modcache.encryption import container, segments
from torch_modcache.encryption.container import Member, Sealing
from torch_modcache.encryption.files import reading
from torch_modcache.encryption.tensors import DTYPES

X = torch.linspace(-1, 1, 24).reshape(3, 8)
MIB = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.enc"


def raw(tensor):
    dense = tensor.resolve_conj().resolve_neg().flatten()
    return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8) if dense.numel() else torch.zeros(0)


def assert_same(loaded, state):
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(raw(loaded[name]), raw(tensor)), name


def every_kind():
    state = {name: torch.randint(2, (3, 8), dtype=torch.uint8).view(dtype) for name, dtype in DTYPES.items()}
    wide = torch.randn(3, 700_000)
    return {
        **state,
        "tied": state["F32"],
        "0-d": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "also empty": torch.zeros(0, 3),
        "transposed": wide.t(),
        "long strided rows": wide[:, 1::2],
        "expanded": torch.ones(1).expand(4, 5),
        "one strided element": X[:1, 3],
        "conjugated": torch.randn(3, dtype=torch.complex64).conj(),
        "naïve/名前": nn.Parameter(torch.ones(1)),
    }


def test_every_dtype_and_layout(path):
    key = modcache.save_encrypted(state := every_kind(), path)
    assert_same(loaded := modcache.load_encrypted(path, key), state)
    assert loaded["tied"] is loaded["F32"] and loaded["empty"] is not loaded["also empty"]
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in loaded.values())


def test_plaintext_is_safetensors(path):
    state = {name: tensor for name, tensor in every_kind().items() if name not in ("tied", "F4", "F8_E8M0")}
    with container.opening(path, modcache.save_encrypted(state, path)) as opened:
        theirs = safetensors.torch.load(bytes(opened.decrypt()[0]))
    assert_same({name: theirs[name] for name in state}, state)


def test_path_bytes_and_files(path):
    key = modcache.save_encrypted(state := mlp().state_dict(), path)
    data = path.read_bytes()
    (padded := io.BytesIO(b"12345" + data)).seek(5)
    read_end, write_end = os.pipe()
    os.write(write_end, data), os.close(write_end)
    with open(path, "rb") as file, open(read_end, "rb") as pipe:
        for source in (str(path), data, bytearray(data), memoryview(data), file, padded, pipe):
            assert_same(modcache.load_encrypted(source, key.to_text()), state)
    with open(path) as text, pytest.raises(TypeError, match="'rb'"):
        modcache.load_encrypted(text, key)


def test_tensors_are_views_of_one_buffer_that_core_dumps_leave_out(path):
    key = modcache.save_encrypted({"a": torch.ones(MIB), "b": torch.ones(MIB)}, path)
    a, b = modcache.load_encrypted(path, key).values()
    assert b.data_ptr() - a.data_ptr() == a.nbytes
    for address in (a.data_ptr(), b.data_ptr() + b.nbytes - 1):
        inside, flags = False, None
        for line in Path("/proc/self/smaps").read_text().splitlines():
            if "-" in line.split()[0]:
                start, stop = (int(number, 16) for number in line.split()[0].split("-"))
                inside = start <= address < stop
            elif inside and line.startswith("VmFlags"):
                flags = line.split()
        assert "dd" in flags


EDGES = [0, 1, MIB - 57, MIB - 56, MIB - 55, MIB, 2 * MIB - 73, 2 * MIB - 72, 2 * MIB - 71, 9 * MIB + 5]


def tink_cipher(key):
    streaming_aead.register()
    parameters = {"ciphertext_segment_size": MIB, "derived_key_size": 32, "hkdf_hash_type": common_pb2.SHA256}
    value = aes_gcm_hkdf_streaming_pb2.AesGcmHkdfStreamingKey(params=parameters, key_value=key).SerializeToString()
    url = "type.googleapis.com/google.crypto.tink.AesGcmHkdfStreamingKey"
    data = tink_pb2.KeyData(type_url=url, value=value, key_material_type=tink_pb2.KeyData.SYMMETRIC)
    entry = tink_pb2.Keyset.Key(key_data=data, status=tink_pb2.ENABLED, key_id=1, output_prefix_type=tink_pb2.RAW)
    keyset = tink_pb2.Keyset(primary_key_id=1, key=[entry]).SerializeToString()
    return cleartext_keyset_handle.read(tink.BinaryKeysetReader(keyset)).primitive(streaming_aead.StreamingAead)


@pytest.mark.parametrize("length", EDGES)
def test_tink_reads_our_body_and_we_read_its(path, tmp_path, length):
    plain, sealing = os.urandom(length), Sealing.of(None, None, None)
    container.write(path, "weights", [Member.of(plain)], sealing)
    with container.opening(path, sealing.keys) as opened:
        assert opened.decrypt()[0] == plain
        key, start = opened.header.terms.subkey(opened.file_key, "body"), len(opened.header.data)
    with tink_cipher(key).new_decrypting_stream(io.BytesIO(path.read_bytes()[start:]), b"member 0") as stream:
        assert stream.read() == plain

    with tink_cipher(key).new_encrypting_stream(open(tmp_path / "theirs", "wb"), b"member 0") as stream:
        stream.write(plain)
    with reading(tmp_path / "theirs") as source:
        assert source.size == segments.sealed_length(length)
        segments.decrypt(key, b"member 0", length, source.read_into, output := memoryview(bytearray(length)))
    assert output == plain


@pytest.mark.slow
@pytest.mark.lengthy
def test_no_tensors_and_over_two_gibibytes(path):
    assert modcache.load_encrypted(path, modcache.save_encrypted({}, path)) == {}
    row = torch.randint(256, (MIB + 1,), dtype=torch.uint8)
    path.unlink()
    key = modcache.save_encrypted({"large": row.expand(2050, -1), "after": torch.tensor([7], dtype=torch.uint8)}, path)
    loaded = modcache.load_encrypted(path, key)
    path.unlink()
    assert all(torch.equal(one, row) for one in loaded["large"]) and loaded["after"] == 7


@pytest.mark.parametrize(
    "value",
    [3, "text", torch.ones(1, device="meta"), torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex128)],
    ids=["number", "text", "meta", "sparse", "complex128"],
)
def test_other_entries_are_refused_by_name(path, value):
    with pytest.raises(ValueError, match="'odd one'"):
        modcache.save_encrypted({"fine": X, "odd one": value}, path)
    assert not list(path.parent.glob("*.enc*"))


def test_failure_leaves_the_earlier_file_and_nothing_else(path):
    key = modcache.save_encrypted({"x": X}, path)

    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        modcache.save_encrypted({"x": torch.ones(4 * MIB)}, path, key, progress=interrupt)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))  # as a full disk does, it refuses the reservation
    try:
        with pytest.raises(OSError) as caught:
            modcache.save_encrypted({"x": torch.ones(MIB)}, path, key)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG and os.listdir(path.parent) == [path.name]
    assert_same(modcache.load_encrypted(path, key), {"x": X})


@pytest.mark.parametrize("lifetime", [60, timedelta(minutes=1)])
def test_expiry_is_checked_before_the_key(path, monkeypatch, lifetime):
    monkeypatch.setattr(time, "time", lambda: 1_000_000_000)
    key = modcache.save_encrypted({"x": X}, path, expires_in=lifetime)
    monkeypatch.setattr(time, "time", lambda: 1_000_000_060)
    assert modcache.load_encrypted(path, key)
    monkeypatch.setattr(time, "time", lambda: 1_000_000_061)
    with pytest.raises(modcache.ExpiredError, match=r"expired at 2001-09-09 01:47:40 UTC; it is now .* 01:47:41"):
        modcache.load_encrypted(path, modcache.generate_key())
    with pytest.raises(modcache.DamagedFileError):
        modcache.load_encrypted(path.read_bytes().replace(b"1000000060000", b"2000000060000"), key)


@pytest.mark.parametrize("lifetime", [0, -1, float("nan"), float("inf"), "1h", True])
def test_bad_lifetime(path, lifetime):
    with pytest.raises((TypeError, ValueError), match="expires_in"):
        modcache.save_encrypted({}, path, expires_in=lifetime)


def tied_model():
    model = Forward(
        lambda self, x: self.second(self.first(x)) + self.offsets, first=nn.Linear(8, 8), second=nn.Linear(8, 8)
    )
    model.second.weight = model.first.weight
    model.register_buffer("offsets", torch.arange(8.0), persistent=False)
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_wrap_loads_weights_first(path, device):
    key = modcache.save_encrypted(original := tied_model(), path)
    assert list(modcache.load_encrypted(path, key)) == list(original.state_dict())
    with torch.device(device):
        model = tied_model()
    parameter = model.first.bias
    check(wrap(model, weights=path, key=key), original, X)
    assert model.second.weight is model.first.weight and model.first.weight.requires_grad
    assert not model.first.weight.untyped_storage().resizable()  # a view of the buffer, not a copy
    assert (model.first.bias is parameter) == (device == "cpu")


def test_ties_follow_the_model(path):
    state = tied_model().state_dict()
    key = modcache.save_encrypted(state, path)
    model = tied_model()
    model.second.weight = nn.Parameter(torch.zeros(8, 8))
    wrap(model, weights=path, key=key)
    assert model.first.weight.data_ptr() != model.second.weight.data_ptr()
    del state["second.weight"]
    modcache.save_encrypted(state, path, key)
    wrap(model := tied_model().double(), weights=path, key=key)
    torch.testing.assert_close(model.second.weight.data, state["first.weight"].double())


def test_model_is_unchanged_when_loading_fails(path):
    model = stack()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    key = modcache.save_encrypted(stack(), path)
    good, state = path.read_bytes(), stack().state_dict()

    def saved(state):
        modcache.save_encrypted(state, path, key)
        return path.read_bytes()

    for data, given, error, message in [
        (good, modcache.generate_key(), modcache.WrongKeyError, "does not open"),
        (good[:-1] + bytes([good[-1] ^ 1]), key, modcache.DamagedFileError, "segment 0"),
        (saved({**state, "5.bias": torch.ones(9)}), key, modcache.WeightsMismatchError, r"5.bias \(\[9\] in the file"),
        (saved({**state, "extra": X}), key, modcache.WeightsMismatchError, "not in the model: extra"),
        (saved(dict(list(state.items())[1:])), key, modcache.WeightsMismatchError, "missing from the file: 0.weight"),
    ]:
        with pytest.raises(error, match=message):
            wrap(model, weights=data, key=given)
        assert_same(model.state_dict(), before)
