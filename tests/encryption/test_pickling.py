"""A pickle is not encrypted, and a library may make one without being asked."""

import copy
import multiprocessing.context
import pickle

import pytest
import safetensors.torch
import torch
from helpers import check, mlp, wrap

import torch_modcache as modcache

PRIVATE, SIGNING = modcache.PrivateKey.generate(), modcache.SigningKey.generate()


def as_for_a_child(holder):
    with pytest.raises(TypeError, match="cannot be pickled, since a pickle is not encrypted"):
        pickle.dumps(holder)
    multiprocessing.context.set_spawning_popen(object())
    try:
        return pickle.loads(pickle.dumps(holder))
    finally:
        multiprocessing.context.set_spawning_popen(None)


@pytest.mark.parametrize("key", [modcache.generate_key(), PRIVATE, SIGNING, modcache.Passphrase("words")], ids=repr)
def test_a_secret_key_is_only_copied_or_given_to_a_child(key):
    twins = as_for_a_child(key), copy.copy(key), copy.deepcopy(key)
    assert all(type(twin) is type(key) and twin.raw == key.raw for twin in twins)


def test_what_holds_no_secret_is_pickled():
    keys = [PRIVATE.public_key(), SIGNING.public_key()]
    assert pickle.loads(pickle.dumps(keys)) == keys
    fast = wrap(model := mlp(), key=modcache.generate_key())  # which only encrypts its cache
    check(pickle.loads(pickle.dumps(fast)), model, torch.ones(2, 8))


def test_a_wrapper_of_encrypted_weights_and_its_copies(tmp_path):
    key = modcache.save_encrypted(model := mlp(), tmp_path / "weights.enc", modcache.generate_key())
    fast = wrap(mlp(), weights=tmp_path / "weights.enc", key=key)
    for twin in (fast, copy.copy(fast), copy.deepcopy(fast), wrap(fast)):
        check(as_for_a_child(twin), model, torch.ones(2, 8))


def test_a_folder(run, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    safetensors.torch.save_file(mlp().state_dict(), "model/model.safetensors")
    run("encrypt model folder.enc --key-file key")
    assert as_for_a_child(modcache.load_folder("folder.enc", "key")).read("config.json") == b"{}"
