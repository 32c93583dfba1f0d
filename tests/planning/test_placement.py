"""Which device each subgraph gets."""

import json

import pytest
import torch
from helpers import (
    ALL_BUT_DRAWS,
    Forward,
    assert_compiled,
    check,
    counts,
    forget_process_state,
    mlp,
    placed,
    reasons,
    stack,
    wrap,
)
from torch import nn

import torch_modcache as modcache
from torch_modcache.cli import main
from torch_modcache.testing import SimulatedDevice

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def test_first_device_takes_all_and_a_new_process_reuses_the_plan(npu):
    model = stack()
    for work in [(1, 3), (0, 0)]:
        forget_process_state()
        check(fast := wrap(model, devices=["npu-a", "cpu"]), model, X)
        assert placed(fast) == ["npu-a"] * 6 and counts(fast) == work
    assert npu.runs == 12
    check(fast := wrap(model), model, X)
    assert "changed: placement" in reasons(fast, "miss") and "changed: device" in reasons(fast, "miss")


@pytest.mark.parametrize("devices", [None, "auto", "cpu", torch.device("cpu"), ["cpu:0"]])
def test_simulated_device_is_never_chosen_unasked(npu, devices):
    check(wrap(model := mlp(), devices=devices), model, X)
    assert npu.runs == 0


def test_patterns_pin_modules_and_the_innermost_wins(npu):
    model = Forward(lambda self, x: self.head(self.body(x)), body=stack(), head=nn.Linear(3, 2))
    check(fast := wrap(model, placement={"body.2": "cpu", "body.[1-3]": "npu-a", "body.5": "npu-a"}), model, X)
    by_name = {subgraph.name: subgraph.device for subgraph in modcache.report(fast).subgraphs}
    assert [name for name, device in by_name.items() if device == "npu-a"] == ["body.1", "body.3", "body.5"]
    check(fast := wrap(model, devices=["npu-a", "cpu"], placement={"body.*": "cpu", "body.1.up": "npu-a"}), model, X)
    on_npu = [subgraph.name for subgraph in modcache.report(fast).subgraphs if subgraph.device == "npu-a"]
    assert len(on_npu) == 2 and on_npu[0].startswith("body.1") and on_npu[1] == "head"


def test_pins_hold_around_a_hook(npu):
    model = stack()
    model[0].register_forward_hook(lambda *_: None)
    check(fast := wrap(model, placement={"2": "npu-a"}), model, X, share=0.9)
    assert placed(fast) == ["cpu", "npu-a", "cpu", "cpu", "cpu"]


@pytest.mark.parametrize("supports", [lambda name: "sort" not in name, {"addmm", "relu"}])
def test_operator_that_a_device_lacks_goes_to_the_next(supports):
    model = Forward(lambda self, x: self.last(self.first(x).sort().values), first=mlp(), last=mlp(4))
    with SimulatedDevice("picky", supports=supports):
        for devices in (["picky", "cpu"], ["picky"]):
            check(fast := wrap(model, devices=devices), model, X)
            assert placed(fast) == ["picky", "cpu", "picky"]


def alternates(self, x):
    x = self.layer(x)
    for _ in range(50):
        x = x.sin().cumsum(-1)
    return x


def test_small_islands_are_merged():
    with SimulatedDevice("picky", supports=lambda name: "cumsum" not in name):
        model = Forward(alternates, layer=nn.Linear(512, 512))  # so chaotic that only torch's own rounding agrees
        check(fast := wrap(model, devices=["picky", "cpu"], backend="eager"), model, torch.randn(32, 512))
        assert placed(fast) == ["picky", "cpu"]


def test_model_too_large_for_a_device_spills_to_the_next(npu):
    model = stack(depth=6)
    first, block = (sum(weight.nbytes for weight in module.parameters()) for module in model[:2])
    with SimulatedDevice("small", memory=first + int(2.5 * block)):
        fast = wrap(model, devices=["small", "npu-a", "cpu"], memory={"npu-a": f"{3 * block} bytes"})
        check(fast, model, X)
        assert placed(fast) == ["small"] * 3 + ["npu-a"] * 3 + ["cpu"] * 2


def test_random_draws_stay_where_the_plain_model_makes_them(npu):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8))
    modcache.warmup(fast := wrap(model, devices=["npu-a"]), X)
    results = [(torch.manual_seed(0), module(X))[1] for module in (fast, model)]
    torch.testing.assert_close(*results)
    assert placed(fast) == ["cpu", "npu-a"]
    assert_compiled(fast, ALL_BUT_DRAWS)


def test_absent_device_is_passed_over():
    check(fast := wrap(model := mlp(), devices=["cuda:63", "openvino:NPU.9", "cpu"]), model, X)
    (subgraph,) = modcache.report(fast).subgraphs
    assert (subgraph.device, subgraph.preferred_device) == ("cpu", "cuda:63")
    with pytest.raises(modcache.NoDeviceError, match=r"cuda:63: this .*; openvino:NPU.9: OpenVINO"):
        wrap(model, devices=["cuda:63", "openvino:NPU.9"])(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["gpu"]}, "unknown device 'gpu'; choose from cpu, cuda:0.*openvino:NPU.*npu-a"),
        ({"devices": []}, "empty"),
        ({"placement": {"1": "openvino:TPU"}}, "unknown device"),
        ({"placement": {"encoder.*": "cpu"}}, "matches no module; there are 0, 1, 2"),
        ({"memory": {"npu-a": "much"}}, "not a size"),
        ({"backend": "openvino"}, "does not run on cpu"),
    ],
)
def test_bad_names_list_the_valid_ones(npu, options, message):
    with pytest.raises(ValueError, match=message):
        wrap(mlp(), **options)


def test_device_by_entry_point_and_the_devices_command(tmp_path, monkeypatch, capsys):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1")
    points = "[torch_modcache.devices]\ncard = plugins:Card\nbroken = no_such_module:Card"
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    check(fast := modcache.wrap(model := mlp(), devices=["card"]), model, X)
    assert placed(fast) == ["card"]

    assert main(["devices", "--json"]) == 0
    tables = [table for table in json.loads(capsys.readouterr().out).values() if isinstance(table, list)]
    rows = {row["name"]: row for table in tables for row in table}
    assert all(rows[name]["usable"] for name in ("cpu", "card", "openvino:CPU", "openvino", "eager"))
    assert "no_such_module" in rows["broken"]["reason"] and all(row["usable"] or row["reason"] for row in rows.values())
    assert main(["devices"]) == 0 and "unusable: ModuleNotFoundError" in capsys.readouterr().out
