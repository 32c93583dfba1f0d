"""One encrypted model for all customers, and a licence for each."""

import dataclasses
import json
import time
import unittest.mock
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from cpp_driver import CppError, Driver
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import TESTS, mlp, wrap

import torch_modcache as modcache
from torch_modcache.encryption import container, times
from torch_modcache.encryption.keys import opening_keys
from torch_modcache.encryption.licenses import License
from torch_modcache.serving.permission import Permission

X, FORMATS, DAY = torch.ones(1, 8), TESTS / "formats", 86_400
# Another key has signed this licence than the file.
STORED = {"license": FORMATS / "1-model.license", "trusted": [FORMATS / "not-secret-licenser.pub"]}


@pytest.fixture
def cli(run):
    for line in ("vendor --kind signing", "stranger --kind signing", "ada --kind recipient", "bob --kind recipient"):
        run(f"keygen {line}")
    return run


def wrapped(model):
    modcache.warmup(fast := wrap(model), X)
    return fast


@pytest.fixture
def model(cli):
    fast = wrapped(model := mlp())
    for path in ("model.enc", "other.enc"):
        modcache.pack(fast, path, "key", sign="vendor")
    modcache.pack(fast, "unsigned.enc", "key")
    issue("ada.license", name="Ada Lovelace & Søn")
    return model


def issue(output, file="model.enc", **terms):
    terms = {"to": "ada.pub", "expires": timedelta(30), "sign": "vendor", **terms}
    return modcache.issue_license(file, "key", output=output, **terms)


def clock_off_by(seconds):
    return unittest.mock.patch.object(times, "now", lambda: int((time.time() + seconds) * 1000))


def test_every_loader_takes_a_licence(cli, model):
    before = Path("model.enc").read_bytes()
    printed = cli(
        "license model.enc --key-file key --to bob.pub --name Bob --expires 2099-12-31 --sign vendor --output b"
    )
    assert (
        "2099-12-31 23:59:59 UTC" in printed and "Bob" in cli("inspect b") and Path("model.enc").read_bytes() == before
    )
    assert "is whole" in cli("verify model.enc --key-file bob --license b --trusted vendor.pub")
    for key, path in (("ada", "ada.license"), ("bob", "b")):
        torch.testing.assert_close(modcache.load("model.enc", key, license=path, trusted="vendor.pub")(X), model(X))
    modcache.save_encrypted(model, "weights.enc", "key", sign="vendor")
    issue("w", "weights.enc")
    torch.testing.assert_close(
        modcache.load_encrypted("weights.enc", "ada", license="w", trusted="vendor.pub"), model.state_dict()
    )
    for contents in (Path("w").read_bytes(), Path("w").read_text()):
        torch.testing.assert_close(wrap(mlp(), weights="weights.enc", key="ada", license=contents)(X), model(X))


def bad_licences():
    """Each with the key and the error."""
    text = Path("ada.license").read_text()
    Path("edited").write_text(json.dumps({**json.loads(text), "expires": times.LATEST_TIME}))
    stranger = modcache.SigningKey.from_text(Path("stranger").read_text())
    forged = dataclasses.replace(
        License.read("ada.license"), expires=times.LATEST_TIME, signer=stranger.public_key().raw
    )
    signature = Ed25519PrivateKey.from_private_bytes(stranger.raw).sign(forged._statement() + forged.wrapped)
    Path("signed again").write_text(dataclasses.replace(forged, signature=signature).to_text())
    Path("cut").write_text(text[:200])
    issue("other", "other.enc"), issue("untrusted", sign="stranger"), issue("over", expires=timedelta(milliseconds=50))
    issue("stranger's", sign="stranger")
    with clock_off_by(2 * DAY):
        issue("early")
    time.sleep(0.1)
    return [
        ("ada.license", "bob", "WrongKeyError", "private key of the customer"),
        ("other", "ada", "WrongKeyError", "another file"),
        ("over", "ada", "ExpiredError", "licence expired at"),
        ("edited", "ada", "SignatureError", "changed since it was signed"),
        ("signed again", "ada", "DamagedFileError", "changed since it was issued"),
        ("stranger's", "ada", "SignatureError", "another key has signed the file"),
        ("early", "ada", "ExpiredError", "licence was issued at .* clock says"),
        ("untrusted", "ada", "SignatureError", "not trusted"),
        ("cut", "ada", "DamagedFileError", "licence"),
        ("model.enc", "ada", "UnsupportedFileError", "not a licence"),
    ]


@pytest.mark.cpp
def test_python_and_cpp_take_and_refuse_the_same(model):
    # As an editor or a mail program may leave it.
    Path("saved").write_text(
        json.dumps(json.loads(Path("ada.license").read_text()), ensure_ascii=False, indent=4),
        "utf-8-sig",
        newline="\r\n",
    )
    modcache.rekey("model.enc", "key", "bob.pub", keep=True)
    issue("for unsigned", "unsigned.enc"), issue("reseller's", sign="stranger")
    with clock_off_by(DAY / 2):
        issue("from another zone")
    with clock_off_by(2 * DAY):
        modcache.pack(wrapped(model), "early.enc", "key", expires_in=60)
    with container.opening("model.enc", "key") as opened:  # it names a signer who has not signed it
        signature = {**opened.header.signature, "signer": License.read("reseller's").signer.hex()}
        header = dataclasses.replace(opened.header, signature=signature).encode(opened.file_key)
        Path("renamed.enc").write_bytes(header + Path("model.enc").read_bytes()[len(header) :])
    taken = [
        ("model.enc", "ada", {"license": "saved"}),
        ("model.enc", "ada", {"license": "saved", "trusted": ["vendor.pub"]}),
        ("model.enc", "ada", {"license": "from another zone"}),
        ("model.enc", "ada", {"license": "reseller's", "trusted": ["stranger.pub"]}),
        ("unsigned.enc", "ada", {"license": "for unsigned", "trusted": ["vendor.pub"]}),
        ("model.enc", "'bob'", {}),
    ]
    trusted = {"untrusted": {"trusted": ["vendor.pub"]}, "signed again": {"trusted": ["stranger.pub"]}}
    refused = [
        *(("model.enc", key, {"license": one, **trusted.get(one, {})}, *error) for one, key, *error in bad_licences()),
        ("model.enc", "ada", {}, "WrongKeyError", "does not open"),
        ("unsigned.enc", "ada", {"license": "for unsigned"}, "SignatureError", "the file is not signed; give"),
        ("renamed.enc", "ada", {"license": "reseller's"}, "SignatureError", "signature is not valid"),
        ("early.enc", "key", {}, "ExpiredError", "file was encrypted at .* clock says"),
    ]
    with Driver() as driver:
        for file, key, options in taken:
            driver.load(file, key, **options)
            torch.testing.assert_close(driver.run(X)["outputs"][""], model(X))
            torch.testing.assert_close(modcache.load(file, key, **options)(X), model(X))
        for file, key, options, error, message in refused:
            with pytest.raises(getattr(modcache, error), match=message):
                modcache.load(file, key, **options)
            with pytest.raises(CppError, match=f"{error}: .*{message}"):
                driver.load(file, key, **options)
        driver.load(FORMATS / "1-model.enc", FORMATS / "not-secret-customer.key", **STORED)


def test_a_stored_licence_of_version_1():
    loaded = modcache.load(FORMATS / "1-model.enc", FORMATS / "not-secret-customer.key", **STORED)
    assert loaded.signatures() == modcache.load(FORMATS / "1-model.enc", FORMATS / "not-secret.key").signatures() != []


def test_the_commands_say_when_a_licence_needs_trusted(cli, model):
    line = "--key-file key --to ada.pub --expires-in 1d --sign vendor --output new"
    assert "trusted" not in cli(f"license model.enc {line}")
    assert "is whole" in cli("verify model.enc --key-file ada --license new")
    assert "must pass vendor.pub as trusted" in cli(f"license unsigned.enc {line}")
    assert "is not trusted" in cli("verify unsigned.enc --key-file ada --license new", 1)
    assert "is whole" in cli("verify unsigned.enc --key-file ada --license new --trusted vendor.pub")


def permission_of_a_server(file, key, license=None):
    with container.opening(file, key, license=license) as opened:
        return Permission(opened, opening_keys(key), None, license and Path(license))


def test_a_servers_clock_never_goes_back(model):
    modcache.pack(wrapped(model), "brief.enc", "key", expires_in=40 * DAY)
    for permission in (
        permission_of_a_server("model.enc", "ada", "ada.license"),
        permission_of_a_server("brief.enc", "key"),
    ):
        with clock_off_by(-400 * DAY):
            permission.require()
        for days in (50, 0):
            with clock_off_by(days * DAY), pytest.raises(modcache.ExpiredError, match="expired at"):
                permission.require()


def test_a_licence_runs_out_while_the_servers_clock_is_set_back(model, monkeypatch):
    permission = permission_of_a_server("model.enc", "ada", "ada.license")
    later = times._uptime() + 31 * DAY * 1000
    monkeypatch.setattr(times, "_uptime", lambda: later)
    with pytest.raises(modcache.ExpiredError, match="licence expired"):
        permission.require()


def test_a_renewal_from_the_future_waits_for_its_time(model, caplog):
    permission = permission_of_a_server("model.enc", "ada", "ada.license")
    with clock_off_by(40 * DAY):
        issue("ada.license")
    permission.require()
    with clock_off_by(35 * DAY), pytest.raises(modcache.ExpiredError, match="licence expired"):
        permission.require()
    with clock_off_by(40 * DAY):
        permission.require()
    assert caplog.text.count("the new licence is not used") == 1


def test_a_trusted_licence_vouches_for_the_contents(model):
    other = dataclasses.replace(License.read("ada.license"), body=bytes(32))
    with container.opening("model.enc", "key") as opened:
        Path("other").write_text(
            other.sealed(opened.file_key, modcache.SigningKey.from_text(Path("vendor").read_text())).to_text()
        )
    with pytest.raises(modcache.SignatureError, match="contents are not those"):
        modcache.load("model.enc", "ada", license="other", trusted="vendor.pub")


def test_a_vendor_can_verify_and_rekey_an_expired_file(cli):
    modcache.save_encrypted(mlp(), "a.enc", "key", expires_in=60)
    with pytest.raises(ValueError, match="the file itself expires"):
        issue("late", "a.enc")
    modcache.save_encrypted(mlp(), "a.enc", "key", expires_in=0.001)
    time.sleep(0.01)
    cli("rekey a.enc --key-file key --new-key-file ada.pub")
    assert "is whole" in (printed := cli("verify a.enc --key-file ada")) and "It expired at" in printed
    with pytest.raises(modcache.ExpiredError):
        modcache.load_encrypted("a.enc", "ada")
