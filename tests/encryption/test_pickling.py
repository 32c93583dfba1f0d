"""A pickle is not encrypted, and a library may make one without being asked."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from helpers import check, mlp, wrap

import torch_modcache as modcache

PRIVATE, SIGNING = modcache.PrivateKey.generate(), modcache.SigningKey.generate()


def through_a_pickle(holder, warning):
    with pytest.warns(modcache.ModcacheWarning, match=f"^pickling {warning} unencrypted"):
        return pickle.loads(pickle.dumps(holder))


@pytest.mark.parametrize("key", [modcache.generate_key(), PRIVATE, SIGNING, modcache.Passphrase("words")], ids=repr)
def test_a_secret_key_warns_when_it_is_pickled_but_not_when_it_is_copied(key):
    twins = through_a_pickle(key, f"a {type(key).__name__} writes its secret"), copy.copy(key), copy.deepcopy(key)
    assert all(type(twin) is type(key) and twin.raw == key.raw for twin in twins)


def test_public_keys_are_pickled_quietly():
    keys = [PRIVATE.public_key(), SIGNING.public_key()]
    assert pickle.loads(pickle.dumps(keys)) == keys


def test_a_wrapper_of_encrypted_weights_warns_when_it_is_pickled_but_not_when_it_is_copied(tmp_path):
    key = modcache.save_encrypted(model := mlp(), tmp_path / "weights.enc", modcache.generate_key())
    fast = wrap(mlp(), weights=tmp_path / "weights.enc", key=key)
    for twin in (through_a_pickle(fast, "a wrapper that was given a key writes its weights"), copy.deepcopy(fast)):
        check(twin, model, torch.ones(2, 8))


def test_a_folder_warns_when_it_is_pickled(run, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    safetensors.torch.save_file(mlp().state_dict(), "model/model.safetensors")
    run("encrypt model folder.enc --key-file key")
    twin = through_a_pickle(modcache.load_folder("folder.enc", "key"), "an encrypted folder writes its files")
    assert twin.read("config.json") == b"{}"
