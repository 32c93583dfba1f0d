"""One encrypted model for all customers, and a licence for each."""

import dataclasses
import json
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from cpp_driver import CppError, Driver
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import TESTS, mlp, wrap
from test_cli_encryption import run  # noqa: F401

import torch_modcache as modcache
from torch_modcache.encryption import times
from torch_modcache.encryption.licenses import License

X, FORMATS = torch.ones(1, 8), TESTS / "formats"


@pytest.fixture
def cli(run):  # noqa: F811
    for line in ("vendor --kind signing", "stranger --kind signing", "ada --kind recipient", "bob --kind recipient"):
        run(f"keygen {line}")
    return run


@pytest.fixture
def model(cli):
    modcache.warmup(fast := wrap(model := mlp()), X)
    for path in ("model.enc", "other.enc"):
        modcache.pack(fast, path, "key")
    issue("ada.license", name="Ada Lovelace & Søn")
    return model


def issue(output, file="model.enc", **terms):
    terms = {"to": "ada.pub", "expires": timedelta(30), "sign": "vendor", **terms}
    return modcache.issue_license(file, "key", output=output, **terms)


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
    """Each with the key, whether the vendor is trusted, and the error."""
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
    time.sleep(0.1)
    return [
        ("ada.license", "bob", "WrongKeyError", "private key of the customer"),
        ("other", "ada", "WrongKeyError", "another file"),
        ("over", "ada", "ExpiredError", "licence expired at"),
        ("edited", "ada", "SignatureError", "changed since it was signed"),
        ("signed again", "ada", "DamagedFileError", "changed since it was issued"),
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
    with Driver() as driver:
        for key, options in (("ada", {"license": "saved", "trusted": ["vendor.pub"]}), ("'bob'", {})):
            driver.load("model.enc", key, **options)
            torch.testing.assert_close(driver.run(X)["outputs"][""], model(X))
            torch.testing.assert_close(modcache.load("model.enc", key, **options)(X), model(X))
        for path, key, error, message in [*bad_licences(), (None, "ada", "WrongKeyError", "does not open")]:
            options = {"license": path} if path else {}
            options |= {"trusted": ["vendor.pub"]} if path == "untrusted" else {}
            with pytest.raises(getattr(modcache, error), match=message):
                modcache.load("model.enc", key, **options)
            with pytest.raises(CppError, match=f"{error}: .*{message}"):
                driver.load("model.enc", key, **options)
        driver.load(FORMATS / "1-model.enc", FORMATS / "not-secret-customer.key", license=FORMATS / "1-model.license")


def test_a_stored_licence_of_version_1():
    loaded = modcache.load(
        FORMATS / "1-model.enc", FORMATS / "not-secret-customer.key", license=FORMATS / "1-model.license"
    )
    assert loaded.signatures() == modcache.load(FORMATS / "1-model.enc", FORMATS / "not-secret.key").signatures() != []


def test_a_trusted_licence_vouches_for_the_contents(model):
    other = dataclasses.replace(License.read("ada.license"), body=bytes(32))
    with modcache.encryption.container.opening("model.enc", "key") as opened:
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
