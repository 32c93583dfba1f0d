"""Prepared weights, copies and engines follow every write to a weight, and watching for one disturbs nothing."""

import copy
import gc
import io
import threading

import numpy
import pytest
import safetensors.torch
import torch
import transformers
from fuzzing import KEY
from helpers import compiled_call, mlp, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.executor import staleness
from torch_modcache.executor.staleness import Watch
from torch_modcache.executor.write_flags import WriteFlag


def step(weight, **how):
    weight.grad = torch.zeros_like(weight).index_fill(0, torch.tensor(50), 1)
    torch.optim.SGD([weight], lr=1, **how).step()


def swap_rows(weight):
    weight.data[[30, 31]] = weight.data[[31, 30]]


WRITES = {
    "a row": lambda weight: weight.data[50].normal_(),
    "rows": lambda weight: weight.data[16:48].mul_(-1),
    "rows swapped": swap_rows,
    "numpy": lambda weight: weight.detach().numpy()[50].__iadd__(1),
    "dlpack": lambda weight: numpy.from_dlpack(weight.detach())[50].__iadd__(1),
    "storage": lambda weight: weight.untyped_storage()[4000:4256].fill_(62),
    "set_": lambda weight: weight.set_(torch.randn_like(weight)),
    "data": lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    "foreach": lambda weight: step(weight, foreach=True),
    "fused": lambda weight: step(weight, fused=True),
    "zeros": lambda weight: weight.data[16:48].zero_(),
}


def through_safetensors(weight, path):
    safetensors.torch.save_file({"weight": weight}, path)
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("weight")


def through_a_mapped_pickle(weight, path):
    torch.save(weight, path)
    return torch.load(path, mmap=True, weights_only=True)


def through_encryption(weight, path):
    modcache.save_encrypted({"weight": weight}, path, KEY)
    return modcache.load_encrypted(path, KEY)["weight"]


LOADERS = [lambda weight, _: weight, through_safetensors, through_a_mapped_pickle, through_encryption]


@pytest.fixture
def reads(monkeypatch):
    """An entry for each time that a weight's bytes are read."""
    shapes, digest = [], staleness._digest
    monkeypatch.setattr(staleness, "_digest", lambda weight: shapes.append(weight.shape) or digest(weight))
    return shapes


def assert_is_steady(watch, weights, reads):
    assert watch.holds_for(weights) and watch.holds_for(weights)
    reads.clear()
    assert watch.holds_for(weights) and not reads


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("write", WRITES)
def test_every_write_shows_and_no_read_does(tmp_path, reads, write, load):
    weight = nn.Parameter(load(values := torch.randn(64, 64), tmp_path / "file").detach())
    values, address = values.clone(), weight.data_ptr()
    watch = Watch([weight])
    torch.save(copy.deepcopy(weight) @ weight, io.BytesIO())
    assert weight.data_ptr() == address  # which also asks to write
    gc.collect(0)
    assert torch.equal(weight, values)
    assert_is_steady(watch, [weight], reads)
    WRITES[write](weight)
    later = Watch([weight])  # which sets the flag again
    assert not watch.holds_for([weight])
    assert_is_steady(later, [weight], reads)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("export", [torch.Tensor.numpy, numpy.from_dlpack])
@pytest.mark.parametrize("is_a_buffer", [False, True])
def test_a_view_that_was_taken_earlier(tmp_path, reads, export, load, is_a_buffer):
    weight = load(torch.randn(64, 64), tmp_path / "file").detach().requires_grad_(not is_a_buffer)
    view = export(weight if is_a_buffer else weight.detach())
    for _ in range(2):
        assert (watch := Watch([weight])).holds_for([weight])
        view[50] += 1
        assert numpy.array_equal(view, weight.tolist()) and not watch.holds_for([weight])
    watch = Watch([weight])
    del view
    assert_is_steady(watch, [weight], reads)


def test_views_that_torch_knows_of_cost_nothing(reads):
    weight = (model := nn.Linear(64, 64)).weight
    state, row = model.state_dict(), weight.data[50]
    with torch.enable_grad():
        result = model(torch.randn(2, 64, requires_grad=True))
    for view in (state["weight"].data, row):
        assert_is_steady(watch := Watch([weight]), [weight], reads)
        view.add_(1)
        assert not watch.holds_for([weight]) and result.grad_fn


def test_memory_that_others_own(tmp_path):
    array, shared = numpy.zeros(64, "float32"), torch.zeros(64)
    watch = Watch([shared])
    shared.share_memory_()
    address = shared.data_ptr()  # as another process has it
    elsewhere = numpy.ctypeslib.as_array((numpy.ctypeslib.ctypes.c_float * 64).from_address(address))
    on_disk = numpy.memmap(tmp_path / "file", "float32", "w+", shape=64)
    mapped = torch.UntypedStorage.from_file(str(tmp_path / "file"), True, 256)[0:256]
    pairs = (torch.from_numpy(array), array), (shared, elsewhere), (torch.empty(0).set_(mapped), on_disk)
    for weight, other in pairs:
        assert (watch := Watch([weight])).holds_for([weight])
        other[30] = 1
        assert weight[30] == 1 and not watch.holds_for([weight])
    assert shared.is_shared() and shared.data_ptr() == address


@torch.inference_mode()
def test_parts_of_one_storage_and_inference_tensors(reads):
    first, second = (whole := torch.randn(2, 64)).unbind()
    watches = Watch([first]), Watch([second]), Watch([first, second])
    whole[1, 30] = 0
    assert_is_steady(watches[0], [first], reads)
    assert not watches[1].holds_for([second]) and not watches[2].holds_for([first, second])
    assert not watches[0].holds_for([second])


def test_a_write_that_is_undone_during_a_long_build():
    watch = Watch([weight := torch.ones(64)])
    weight.data[30] = 2
    watch.copies({0: weight})
    weight.data[30] = 1
    assert not watch.holds_for([weight])


def test_the_last_write_of_another_thread_shows():
    weight = torch.zeros(256, 256)

    def write():
        for _ in range(20):
            weight.data.add_(1)

    for _ in range(10):
        (writer := threading.Thread(target=write)).start()
        watch = Watch([weight])
        while writer.is_alive():
            watch = watch if watch.holds_for([weight]) else Watch([weight])
        assert not watch.holds_for([weight]) or watch.stamps[0].digest == Watch([weight.clone()]).stamps[0].digest
    assert weight.eq(200).all()


def test_an_engine_follows_a_write_through_data():
    pytest.importorskip("openvino")
    model, x = mlp(64), torch.randn(3, 64)
    modcache.warmup(fast := wrap(model, devices=["openvino:CPU", "cpu"]), x)
    model[0].weight.data[4:12].zero_()
    torch.testing.assert_close(fast(x), model(x))
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, x), model(x))
    assert [part.backend for part in modcache.report(fast).subgraphs] == ["openvino"]


@pytest.mark.slow
def test_a_frozen_model_from_pretrained_with_tied_weights(tmp_path, reads):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=0, n_head=2, n_positions=8, use_cache=False)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    model, ids = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "model"), torch.tensor([[3, 50, 30]])
    modcache.warmup(fast := wrap(model, freeze=True), ids)
    assert any(part.copies_weights for part in modcache.report(fast).subgraphs)
    for write in (lambda _: None, *WRITES.values()):
        write(model.lm_head.weight)
        for _ in range(4):
            reads.clear()
            torch.testing.assert_close(compiled_call(fast, ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
        assert not reads and model.lm_head.weight is model.transformer.wte.weight


def test_a_flag_that_keeps_dropping_is_seldom_set_again():
    watch, before = Watch([weight := torch.ones(64)]), WriteFlag.times_set
    for _ in range(1000):
        assert weight.data_ptr() and watch.holds_for([weight])
    weight.data[30] = 0
    assert WriteFlag.times_set - before < 8 and not watch.holds_for([weight])


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(64, 64),
        lambda: nn.utils.weight_norm(nn.Linear(64, 64)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
    ],
)
def test_plain_calls_drop_no_flag_since_threads_could_do_it_at_once(make):
    model, x = nn.Sequential(nn.Linear(64, 64), make()).eval(), torch.randn(3, 2, 64)
    modcache.warmup(wrap(model), x)
    model[1].double().float()  # which gives it new memory
    watch = Watch(weights := list(model.parameters()))
    flags = list(map(torch._C._is_cow_tensor, weights))
    model(x)
    assert flags[0] and flags == list(map(torch._C._is_cow_tensor, weights)) and watch.holds_for(weights)
    weights[-1].data[30] += 1
    assert not watch.holds_for(weights)
