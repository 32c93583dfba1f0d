"""A damaged program is refused by both loaders, or its steps refuse their operands. Nothing crashes."""

import contextlib
import json
import random
import re
from collections import Counter

import pytest
import torch
from cpp_driver import CppError, Driver
from fuzzing import KEY, mutated_json
from helpers import Forward, members_of, wrap
from program_fuzzing import fuzz, lowered_cases, outcomes
from torch import nn

import torch_modcache as modcache
from torch_modcache.encryption import container

pytestmark = [pytest.mark.cpp, pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")]
X = torch.linspace(-1, 1, 24).reshape(3, 8)
STEPS = """reshape permute slice select expand cat pad embedding arange fused panels layer product max_pool attention
recurrence torch float32 bf16 int8 int4 winograd depthwise grouped chain fold grouped_product weight_gradient sums
moments attention_gradients"""


def test_mutated_programs_and_operands_under_the_sanitizers():
    cases = lowered_cases()
    words = {word for case in cases for line in re.findall(r"[=;] (\w+) (\S*)", case.text) for word in line}
    assert set(STEPS.split()) <= words and set(outcomes(cases)) == {"done"}
    found = Counter(fuzz(cases, seed=0, rounds=4000))
    assert min(found["refused"], found["failed"], found["done"]) > 400


@pytest.fixture(scope="module")
def driver():
    with Driver() as running:
        yield running


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """Of a model with one program, which has a symbol, a preparation, and `cumsum` as its one torch step."""
    model = Forward(lambda self, x: self.linear(x).cumsum(1), linear=nn.Linear(8, 8))
    with torch.no_grad():
        fast = wrap(model, cache=False)
        for rows in (2, 4):
            modcache.warmup(fast, torch.ones(rows, 8))
    modcache.pack(fast, path := tmp_path_factory.mktemp("damaged") / "model.enc", KEY)
    manifest, graphs, code, weights = members_of(path, KEY)
    fields = json.loads(manifest)
    _, item = fields["programs"]  # the first is for two rows only
    fields["programs"] = [{**item, "start": 0}]
    return json.dumps(fields), graphs, code[item["start"] : item["stop"]], weights


def write_changed(path, members, change):
    """`change` gets the program's fields together with those that the manifest has for it."""
    manifest = json.loads(members[0])
    (item,) = manifest["programs"]
    program = change({**item, **json.loads(members[2])})
    code = json.dumps({name: program.get(name) for name in ("text", "operators")}).encode()
    item.update(graph=program.get("graph"), preparation=program.get("preparation"), stop=len(code))
    changed = [json.dumps(manifest).encode(), members[1], code, members[3]]
    container.write(path, "model", list(map(container.Member.of, changed)), container.Sealing.of(KEY, None, None))


def with_text(old, new):
    return lambda program: {**program, "text": re.sub(old, new, program["text"], count=1)}


def with_call(name, *args, **kwargs):
    return lambda program: {**program, "operators": [[f"aten.{name}", args, kwargs]]}


def with_preparation(**fields):
    return lambda program: {**program, "preparation": {**program["preparation"], **fields}}


OPERAND = {"value": 0}
DAMAGE = {
    "another version": with_text("program 1", "program 0"),
    "another number of symbols": with_text("symbols 1", "symbols 2"),
    "an unknown step": with_text("= layer", "= lair"),
    "a value that is made later": with_text(r"float32 %\d", "float32 %99"),
    "no result": with_text("return.*", "return"),
    "no end": with_text("return.*", ""),
    "no text": lambda program: {**program, "text": None},
    "another graph": lambda program: {**program, "graph": "absent"},
    "no preparation": lambda program: {**program, "preparation": None, "text": program["text"] + " %0 [] []"},
    "a preparation that reads no argument": with_preparation(reads=[7, 8]),
    "a preparation that drops the sizes": with_preparation(keeps=[1, 1]),
    "too few operators": lambda program: {**program, "operators": []},
    "too many operators": lambda program: {**program, "operators": program["operators"] * 2},
    "no operator": lambda program: {**program, "operators": [["getitem", [OPERAND, 0], {}]]},
    "an operand out of range": with_call("cumsum.default", {"value": 1}, 1),
    "a negative operand": with_call("cumsum.default", {"value": -1}, 1),
    "too few arguments": with_call("cumsum.default", OPERAND),
    "too many arguments": with_call("cumsum.default", OPERAND, 1, None, 1),
    "an argument twice": with_call("cumsum.default", OPERAND, 1, dim=0),
    "an unknown keyword": with_call("cumsum.default", OPERAND, 1, depth=0),
    "a tensor for a number": with_call("cumsum.default", OPERAND, OPERAND),
    "a list for a tensor": with_call("cumsum.default", [OPERAND], 1),
    "a number for a dtype": with_call("cumsum.default", OPERAND, 1, dtype=99),
    "a function for a dtype": with_call("cumsum.default", OPERAND, 1, dtype={"torch": "save"}),
    "an unknown symbol": with_call("cumsum.default", OPERAND, {"size": "s1"}),
    "words in a size": with_call("cumsum.default", OPERAND, {"size": "1 none -> tensor"}),
    "an unknown operator in a size": with_call("cumsum.default", OPERAND, {"size": ["^", 1, 1]}),
    "another device": with_call("ones_like.default", OPERAND, device={"device": "meta"}),
    "an operator that changes its operand": with_call("resize_.default", OPERAND, [999]),
    "an operator that returns a number": with_call("numel.default", OPERAND),
}


def test_the_undamaged_program_runs(tmp_path, members, driver):
    write_changed(path := tmp_path / "model.enc", members, with_call("cumsum.default", OPERAND, dim=1, dtype=None))
    driver.load(path, KEY)
    run, reply = modcache.load(path, KEY), driver.run(X)
    torch.testing.assert_close(reply["outputs"][""], run(X))
    assert reply["subgraphs"] == [["cpu", "native", "memory"]] and modcache.report(run).subgraphs[0].origin == "packed"


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_at_load(tmp_path, members, driver, damage):
    write_changed(path := tmp_path / "model.enc", members, DAMAGE[damage])
    with pytest.raises(modcache.DamagedFileError):
        modcache.load(path, KEY)
    with pytest.raises(CppError, match=r"^DamagedFileError"):
        driver.load(path, KEY)


def test_a_program_that_refuses_its_operands_gives_way_to_its_graph(tmp_path, members, driver):
    write_changed(path := tmp_path / "model.enc", members, lambda program: program)
    expected = modcache.load(path, KEY)(X)
    write_changed(path, members, with_call("cumsum.default", OPERAND, 5))
    driver.load(path, KEY)
    with pytest.warns(modcache.ModcacheWarning, match="runs eagerly"):
        run = modcache.load(path, KEY)
        results = [run(X), run(X), (reply := driver.run(X))["outputs"][""]]
    torch.testing.assert_close(results, [expected] * 3)
    assert reply["subgraphs"] == [["cpu", "eager", "memory"]]


@pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")
def test_mutated_operators_and_preparations_give_only_our_errors(tmp_path, members, driver):
    rng, path, loaded = random.Random(0), tmp_path / "model.enc", Counter()

    def change(program):
        name = rng.choice(["operators", "preparation"])
        return {**program, name: json.loads(mutated_json(rng, json.dumps(program[name])))}

    for _ in range(200):
        write_changed(path, members, change)
        with contextlib.suppress(modcache.ModcacheError):
            assert modcache.load(path, KEY)(X).shape == X.shape
            loaded["Python"] += 1
        try:
            driver.load(path, KEY)
        except CppError as error:
            assert re.match("DamagedFileError|Error: the model needs the operator", str(error))
        else:
            assert driver.run(X)["outputs"][""].shape == X.shape
            loaded["C++"] += 1
    assert 0 < loaded["C++"] < 150 and 0 < loaded["Python"] < 150
