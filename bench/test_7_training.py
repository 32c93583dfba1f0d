"""Training steps."""

import copy
import statistics

import pytest
import torch
from figures import FIGURES, run_script, steady
from workloads import ADAMW, TRAINED, loss_of, model_to_train, training_step

import torch_modcache as modcache

SECONDS, WARM_ROUNDS = 15, 2


@torch.enable_grad()
def assert_same_gradients(fast, model, inputs):
    model.load_state_dict(fast.state_dict())
    gradients = []
    for one in (fast, model):
        torch.manual_seed(0)
        one.zero_grad()
        loss_of(one, inputs).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in one.parameters() if weight.grad is not None]))
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()  # rounding flips a few ReLUs


@pytest.mark.parametrize("name", TRAINED)
def test_training_step(record, name):
    model, inputs = model_to_train(name)
    torch.compiler.reset()
    ways = {"eager": lambda model: model, "torch.compile": torch.compile, "modcache": modcache.wrap}
    peers = {label: way(copy.deepcopy(model)) for label, way in ways.items()}
    steps = {label: training_step(peer, inputs, ADAMW) for label, peer in peers.items()}
    for step in [*steps.values()] * 2:
        step()
    assert_same_gradients(peers["modcache"], model, inputs)
    record(f"training, {name}", steady("Training step", name, steps, SECONDS)["modcache"])
    row = FIGURES["Training step"][name]
    row["vs the faster"] = min(row["vs eager"], row["vs torch.compile"])
    assert modcache.report(peers["modcache"]).eager_calls == 1


@pytest.mark.parametrize(("name", "batch"), [("MiniLM-L6", 256), ("ResNet-50", 16)])
def test_peak_memory_of_training(tmp_path, name, batch):
    theirs, ours = (
        run_script("training_memory.py", name, peer, batch, TORCH_MODCACHE_DIR=str(tmp_path))
        for peer in ("eager", "modcache")
    )
    FIGURES["Peak memory of training, from an empty cache"][f"{name}, batch {batch}"] = {
        "eager, first step (MB)": theirs[0],
        "ours over eager's, first step": ours[0] / theirs[0],
        "ours over eager's, four steps": ours[-1] / theirs[-1],
    }


def test_warm_start(record):
    work, name = "training step", "MiniLM-L6"
    peers = ("torch.compile", "modcache")
    _, *rounds = [{peer: run_script("start.py", name, peer, work) for peer in peers} for _ in range(1 + WARM_ROUNDS)]
    assert all(turn["modcache"]["second_compiled"] and not turn["modcache"]["work"] for turn in rounds)
    theirs = statistics.median(turn["torch.compile"]["first"] for turn in rounds)
    ours = record(f"first {work}", [turn["modcache"]["first"] for turn in rounds])
    row = {"modcache (s)": ours, "torch.compile (s)": theirs, "vs torch.compile": theirs / ours}
    FIGURES["Warm start of other work"][f"first {work}, {name}"] = row
