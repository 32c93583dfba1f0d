"""Kinds of key, recipients and signatures."""

import hashlib
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_modcache as modcache
from torch_modcache import Passphrase, PrivateKey, SigningKey
from torch_modcache.encryption import container, segments
from torch_modcache.encryption.container import Member

STATE = {"x": torch.arange(6.0)}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_MODCACHE_KEY", raising=False)
    return tmp_path / "weights.enc"


def opens(*args, **options):
    return torch.equal(modcache.load_encrypted(*args, **options)["x"], STATE["x"])


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "  {} \t\n\n"])
def test_key_as_users_save_it(path, tmp_path, monkeypatch, form):
    text = form.format(modcache.save_encrypted(STATE, path).to_text())
    (file := tmp_path / "my key.txt").write_bytes(text.encode())
    assert opens(path, file) and opens(path, str(file)) and opens(path, text)
    monkeypatch.setenv("TORCH_MODCACHE_KEY", text)
    assert opens(path) and modcache.save_encrypted(STATE, path) == modcache.Key.from_text(text)


def test_no_error_or_repr_shows_a_secret(path, tmp_path):
    key = modcache.save_encrypted(STATE, path)
    text = key.to_text()
    (utf16 := tmp_path / "utf16").write_text(text, "utf-16")
    slip = text[:-1] + ("0" if text[-1] != "0" else "1")
    for given, message in [
        (slip, "checksum"),
        (text[:-3], "72 hex digits"),
        (utf16, "UTF-8"),
        ("hunter2", "Passphrase"),
        (tmp_path / "nothing", "no key file"),
        (None, "TORCH_MODCACHE_KEY"),
        (PrivateKey.generate().public_key(), "not a PublicKey"),
    ]:
        with pytest.raises(modcache.WrongKeyError, match=message) as caught:
            modcache.load_encrypted(path, given)
        assert key.raw.hex()[:16] not in str(caught.value) and "hunter2" not in str(caught.value)
    with pytest.raises(ValueError, match="where the file's path belongs"):
        modcache.load_encrypted(text, path)
    assert [repr(one) for one in (key, Passphrase("hunter2"))] == ["Key(hidden)", "Passphrase(hidden)"]


def test_key_file_is_private_and_never_overwritten(tmp_path):
    modcache.generate_key().save(file := tmp_path / "key")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        modcache.generate_key().save(file)


def test_several_recipients_and_wrong_keys(path, monkeypatch):
    key, first, second = modcache.generate_key(), PrivateKey.generate(), PrivateKey.generate()
    modcache.save_encrypted(STATE, path, [key, Passphrase("café"), first.public_key(), second.public_key().to_text()])
    assert all(opens(path, one) for one in (key, Passphrase("cafe\u0301"), second, [modcache.generate_key(), first]))
    monkeypatch.setattr(segments, "decrypt", None)  # a wrong key never gets that far
    for wrong in (modcache.generate_key(), Passphrase("tea"), PrivateKey.generate()):
        with pytest.raises(modcache.WrongKeyError, match="key, passphrase, public"):
            modcache.load_encrypted(path, wrong)


def test_rekey_keeps_the_body_the_dates_and_the_signature(path, monkeypatch):
    vendor, customer = SigningKey.generate(), PrivateKey.generate()
    old = modcache.save_encrypted(STATE, path, expires_in=1000, sign=vendor)
    before, facts = path.read_bytes(), modcache.inspect_encrypted(path)
    with monkeypatch.context() as patch:
        patch.setattr(segments, "decrypt", None)
        modcache.rekey(path, old, customer.public_key(), keep=True)
    assert opens(path, old) and opens(path, customer, trusted=vendor.public_key())
    modcache.rekey(path, customer, keep=[1])
    with pytest.raises(modcache.WrongKeyError):
        modcache.load_encrypted(path, old)
    with pytest.raises(ValueError, match="1 to 1024 recipients"):
        modcache.rekey(path, customer)
    assert path.read_bytes()[-100:] == before[-100:] and opens(path, customer)
    assert modcache.inspect_encrypted(path) == {**facts, "recipients": ["public"]}


def test_loader_with_trusted_keys_refuses_anything_else(path):
    vendor, stranger = SigningKey.generate(), SigningKey.generate()
    trusted = [SigningKey.generate().public_key(), vendor.public_key()]
    key = modcache.generate_key()
    for signer, message in [(None, "not signed"), (stranger, "not trusted")]:
        modcache.save_encrypted(STATE, path, key, sign=signer)
        with pytest.raises(modcache.SignatureError, match=message):
            modcache.load_encrypted(path, key, trusted=trusted)
    modcache.save_encrypted(STATE, path, key, sign=vendor)
    assert opens(path, key, trusted=trusted) and opens(path, key)


def test_customer_who_has_the_key_cannot_change_a_signed_file(path):
    vendor = SigningKey.generate()
    key = modcache.save_encrypted(STATE, path, sign=vendor)
    with container.opening(path, key) as opened:
        plain, header, file_key = bytes(opened.decrypt()[0]), opened.header, opened.file_key
    body = memoryview(bytearray(segments.sealed_length(len(plain))))
    changed = Member.of(plain[:-4] + bytes(4))
    hashes = segments.encrypt(header.terms.subkey(file_key, "body"), b"member 0", *changed, body, hashed=True)
    assert not opens(header.data + body, key)  # well formed, with other weights
    rehashed = replace(header, signature={**header.signature, "body": hashlib.sha256(hashes).hexdigest()})
    for forged in (header.data + body, rehashed.encode(file_key) + body):
        with pytest.raises(modcache.SignatureError):
            modcache.load_encrypted(forged, key, trusted=vendor.public_key())


def test_key_files_as_people_name_and_save_them(run, tmp_path, monkeypatch):
    modcache.save_encrypted(STATE, "a.enc", "key")
    monkeypatch.setenv("HOME", str(tmp_path))
    text = Path("key").read_text().strip()
    Path("quoted").write_text(f'"{text}"\r\n')
    for key in ("~/key", Path("~/key"), '"key"', "'~/key'", "quoted", f"'{text}'"):
        torch.testing.assert_close(modcache.load_encrypted("a.enc", key), STATE)
    for encoding in ("utf-16", "utf-16-le"):
        Path("wide").write_text(text, encoding)
        with pytest.raises(modcache.WrongKeyError, match="not text in UTF-8"):
            modcache.load_encrypted("a.enc", "wide")
