"""Which weights are taken from a checkpoint or a model, and under which names."""

import argparse
from pathlib import Path

import numpy
import pytest
import torch
from helpers import Forward, mlp, wrap
from torch import nn

import torch_modcache as modcache

STATE = {"weight": torch.arange(6.0).view(2, 3)}
pytestmark = pytest.mark.usefixtures("run")


@pytest.fixture
def cli(run):
    torch.save(STATE, "a.pt")
    return run


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": {**STATE, "extra": {"version": 1}}, "norm": {"mean": torch.ones(3), "std": torch.ones(3)}},
        {"model": [STATE], "norm": {"mean": torch.ones(3)}},
        {"model": torch.ones(2), "norm": {"mean": torch.ones(3)}},
        {"model": argparse.Namespace(**STATE), "norm": {"mean": torch.ones(3)}},
    ],
)
def test_no_weights_are_silently_left_out(cli, checkpoint):
    torch.save(checkpoint, "b.pt")
    assert "norm; choose one with --entry" in cli("encrypt b.pt out --key-file key", 1)


def test_checkpoints_of_training_scripts_and_of_lightning(cli):
    others = {"args": argparse.Namespace(path=Path("x"), lr=0.1), "best": numpy.float64(0.5), "curve": numpy.ones(3)}
    others |= {"callbacks": {"best": {"score": torch.tensor(0.5)}}, "rng_state": torch.get_rng_state()}
    torch.save({"state_dict": {"model.weight": STATE["weight"]}, **others}, "b.ckpt")
    assert "--remove-prefix model" in cli("encrypt b.ckpt out --key-file key")
    assert "no name starts with net." in cli("encrypt b.ckpt out --key-file key --remove-prefix net", 1)
    cli("encrypt b.ckpt out --key-file key --remove-prefix model.")
    torch.testing.assert_close(modcache.load_encrypted("out", "key"), STATE)


def test_wrappers_leave_no_prefix():
    model = Forward(None, module=mlp(), inner=torch.compile(mlp(), backend="eager"))
    modcache.save_encrypted(parallel := nn.DataParallel(model), "a.enc", "key")
    plain = Forward(None, module=mlp(), inner=mlp())
    assert list(modcache.load_encrypted("a.enc", "key")) == list(plain.state_dict())
    modcache.save_encrypted(parallel.state_dict(), "with prefixes.enc", "key")
    for path in ("a.enc", "with prefixes.enc"):
        other = nn.DataParallel(Forward(None, module=mlp(), inner=torch.compile(mlp(), backend="eager")))
        torch.testing.assert_close(wrap(other, weights=path, key="key").state_dict(), parallel.state_dict())
