import copy
import weakref

import pytest
import torch
from helpers import (
    ALL_BUT_DRAWS,
    Block,
    Forward,
    assert_compiled,
    compiled_call,
    counts,
    forget_process_state,
    mlp,
    placed,
    stack,
    wrap,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_modcache as modcache
from torch_modcache.guards.structure import tensors_in


@pytest.fixture(autouse=True)
def gradients(isolated):
    with torch.enable_grad():
        yield


def loss_of(result):
    return sum(tensor.float().sin().sum() for tensor in tensors_in(result) if tensor.requires_grad)


def assert_same_state(model, plain, **tolerances):
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **tolerances)
    grads = [{name: weight.grad for name, weight in one.named_parameters()} for one in (model, plain)]
    torch.testing.assert_close(*grads, **tolerances)


def compare(model, *shapes, rounds=3, loss=loss_of, tolerances=None, share=ALL_BUT_DRAWS, **options):
    """Accumulates gradients through a wrapper and through a copy of the model. The last call must be compiled."""
    plain, fast, tolerances = copy.deepcopy(model), wrap(model, strict=True, **options), tolerances or {}
    for step in range(rounds):
        inputs, outcomes = [torch.randn(shape) for shape in shapes or [(3, 8)]], []
        for run in (plain, fast if step < rounds - 1 else lambda *args: compiled_call(fast, *args, share=share)):
            torch.manual_seed(step)
            leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            result = run(*leaves)
            loss(result).backward()
            flags = [tensor.requires_grad for tensor in tensors_in(result)]
            outcomes.append((result, flags, [leaf.grad for leaf in leaves], torch.get_rng_state()))
        torch.testing.assert_close(outcomes[1], outcomes[0], **tolerances)
        assert_same_state(model, plain, **tolerances)
    return fast


def convolutions():
    def unit():
        return [nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]

    return nn.Sequential(*unit(), nn.MaxPool2d(2), *unit(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, 2))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 10)
        self.head.weight = self.table.weight

    def forward(self, x):
        ids = x.detach().argmax(-1)
        return nn.functional.cross_entropy(self.head(self.table(ids) * x), ids)


def test_both_directions_are_split_and_equal_blocks_share_code():
    report = modcache.report(compare(stack(4).train()))
    backward = [part for part in report.subgraphs if part.name.endswith("(backward)")]
    assert len(backward) == 6 and len({part.key for part in backward}) == 3 and report.compiles == 6


def test_the_backward_pass_runs_the_planned_code(npu):
    fast = compare(stack(4).train(), devices=["npu-a", "cpu"])
    loss, before = fast(torch.randn(3, 8, requires_grad=True)).sum(), npu.runs
    loss.backward()
    assert npu.runs == before + 6


@pytest.mark.slow
def test_a_restarted_job_neither_traces_nor_compiles():
    compare(convolutions(), (2, 4, 6, 6))
    forget_process_state()
    assert counts(compare(convolutions(), (2, 4, 6, 6))) == (0, 0)


def _stop_gradient(module, x):
    with torch.no_grad():
        scale = module.a(x).abs()
    return module.b(x) * scale + module.a(x).detach(), scale


def _in_place(module, x):
    y = module.a(x)
    y[:, :2] = module.b(x)[:, 2:4]
    y.mul_(2).add_(x)
    return y.relu_()


def _running_mean(module, x):
    module.mean.mul_(0.9).add_(x.detach().mean(0))
    return module.a(x) * module.mean.clone()


FORWARDS = {
    "stopped gradients": _stop_gradient,
    "in place": _in_place,
    "a buffer": _running_mean,
    "an unused layer": lambda m, x: m.a(x),
    "its own input": lambda m, x: (x, x + 1, m.a(x)[:, 1:3], m.b.weight),
    "one gradient for two weights": lambda m, x: x + (m.a.bias + m.b.bias),
    "integers": lambda m, x: {"top": m.a(x).topk(2), "none": None},
    "dropout": lambda m, x: nn.functional.dropout(m.b(nn.functional.dropout(m.a(x), 0.5)), 0.1),
    "attention": lambda m, x: nn.functional.scaled_dot_product_attention(*[m.a(x)[None, None]] * 3, dropout_p=0.2),
    "fused attention": lambda m, x: nn.functional.scaled_dot_product_attention(*[m.a(x)[None, None]] * 3),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_match_eager(name):
    compare(Forward(FORWARDS[name], a=nn.Linear(8, 8), b=nn.Linear(8, 8), mean=nn.Buffer(torch.ones(8))))


def test_tied_weights_and_a_loss_inside_the_model():
    compare(Lookup())


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(8, 4, 2), lambda: nn.GRU(8, 4), lambda: nn.TransformerEncoderLayer(8, 2, 16)]
)
def test_torchs_own_layers(make):
    compare(make(), (5, 2, 8))


def test_frozen_layers_get_no_gradient_until_they_thaw():
    model = stack(3).train()
    model[1].requires_grad_(False)
    fast = compare(model)
    model[1].requires_grad_(True)
    for _ in range(2):
        model.zero_grad()
        fast(torch.randn(3, 8)).sum().backward()
        assert model[1].up.weight.grad is not None


def test_an_unused_output_leaves_its_weights_without_a_gradient():
    def forward(module, x):
        return module.a(x), (module.b(x) * 0 + x * 0).sqrt()  # whose derivative is infinite

    model = Forward(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    compare(model, loss=lambda result: result[0].sum())
    assert model.b.weight.grad is None


@pytest.mark.parametrize(("make", "shape"), [(lambda: stack(3), (3, 8)), (convolutions, (2, 4, 6, 6))])
def test_autocast(make, shape):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        compare(make().train(), shape, tolerances={"rtol": 0.03, "atol": 0.03})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_keep_only_their_inputs(reentrant):
    def forward(module, x):
        for block in module.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    fast = compare(Forward(forward, blocks=nn.ModuleList(Block() for _ in range(3))))
    result = fast(torch.randn(3, 8, requires_grad=True))
    assert [tensor.shape for tensor in result.grad_fn.saved_tensors if not isinstance(tensor, nn.Parameter)] == [(3, 8)]


def test_retain_graph_and_a_second_backward_without_it():
    def twice(result):
        loss_of(result).backward(retain_graph=True)
        return result.sum()

    fast = compare(stack(2).train(), loss=twice)
    result = fast(torch.randn(3, 8, requires_grad=True))
    result.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        result.sum().backward()


@pytest.mark.parametrize(("make", "shape"), [(lambda: stack(3), (3, 8)), (convolutions, (2, 4, 6, 6))])
def test_a_gradient_penalty(make, shape):
    model, x = make().train(), torch.randn(shape, requires_grad=True)
    plain, fast = copy.deepcopy(model), wrap(model)
    modcache.warmup(fast, x)
    for run in (plain, lambda x: compiled_call(fast, x, share=ALL_BUT_DRAWS)):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_state(model, plain, rtol=1e-4, atol=1e-4)


def test_the_gradient_of_one_output_with_respect_to_another():
    model = Forward(lambda m, x: (hidden := m.a(x).tanh(), m.b(hidden)), a=nn.Linear(8, 8), b=nn.Linear(8, 2))
    fast, x = wrap(model), torch.randn(3, 8)
    modcache.warmup(fast, x)
    slopes = [torch.autograd.grad(last.sum(), hidden) for hidden, last in (model(x), compiled_call(fast, x))]
    torch.testing.assert_close(*slopes)


def test_a_vectorized_jacobian():
    fast, x = wrap(model := mlp()), torch.randn(8, requires_grad=True)
    modcache.warmup(fast, x)
    torch.testing.assert_close(*(torch.autograd.functional.jacobian(one, x, vectorize=True) for one in (fast, model)))
    assert modcache.report(fast).compiled_calls == 1


def test_changing_a_weight_before_backward_raises_as_in_eager():
    fast = compare(model := mlp())
    loss = fast(torch.randn(3, 8, requires_grad=True)).sum()
    model[2].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_two_calls_before_one_backward():
    model, batches = convolutions(), torch.randn(2, 2, 4, 6, 6)
    plain, fast = copy.deepcopy(model), wrap(model)
    for run in (plain, fast):
        torch.manual_seed(0)
        sum(run(batch).sum() for batch in batches).backward()
    assert modcache.report(fast).compiled_calls == 1
    assert_same_state(model, plain)


def test_backward_frees_the_activations():
    fast = compare(stack(2).train())
    x = torch.randn(3, 8, requires_grad=True) * 2
    alive, loss = weakref.ref(x), fast(x).sum()
    del x
    loss.backward()
    assert alive() is None


def test_backward_hooks_fire():
    model, calls = stack(2).train(), []
    fast = compare(model)
    model[1].register_full_backward_hook(lambda *_: calls.append("module"))
    model[0].weight.register_hook(lambda _: calls.append("weight"))
    for _ in range(3):
        fast(torch.randn(3, 8)).sum().backward()
    assert calls == ["module", "weight"] * 3


def test_train_and_eval_each_keep_their_plan():
    fast, x = wrap(convolutions()), torch.randn(2, 4, 6, 6)
    for _ in range(3):
        fast.train()(x).sum().backward()
        with torch.no_grad():
            fast.eval()(x)
    report = modcache.report(fast)
    assert (report.traces, report.eager_calls) == (2, 2)
    assert_compiled(fast)


def test_batch_sizes_become_dynamic():
    model = stack(2).train()
    plain, fast = copy.deepcopy(model), wrap(model)
    for rows in (2, 3, 9, 4, 30):
        x = torch.randn(rows, 8)
        for run in (plain, fast):
            run(x).mean().backward()
    assert_same_state(model, plain)
    assert (modcache.report(fast).traces, modcache.report(fast).compiled_calls) == (2, 3)


def train(model, optimizer, between=lambda step: None, midway=lambda step: None):
    torch.manual_seed(0)
    losses = []
    for step in range(8):
        between(step)
        optimizer.zero_grad()
        losses.append(model(torch.randn(2, 4, 6, 6)).square().mean())
        midway(step)
        losses[-1].backward()
        optimizer.step()
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lost", "oom"])
@pytest.mark.parametrize("moment", ["between", "midway"])
def test_adam_through_a_failover_and_back(npu, fault, moment):
    model = convolutions()
    plain, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.01)
    fast, places = wrap(model, devices=["npu-a", "cpu"]), []

    def disturb(step):
        places.append("npu-a" in placed(fast))
        if step == 3:
            npu.fail(fault)
        elif step == 5:
            npu.recover()
            modcache.wait(fast)

    expected = train(plain, torch.optim.Adam(plain.parameters(), 0.01))
    torch.testing.assert_close(train(fast, optimizer, **{moment: disturb}), expected)
    assert_same_state(model, plain)
    # The first call, and the one that ran on the CPU's eager kernels while its code was being built.
    assert places[2] and not places[5] and places[7] and modcache.report(fast).eager_calls in (1, 2, 3)
    assert_compiled(fast, ALL_BUT_DRAWS)


def test_a_device_whose_code_holds_weights_is_passed_over():
    assert set(placed(compare(mlp(), devices=["openvino:CPU", "cpu"]))) == {"cpu"}


def test_a_bad_label_raises_as_in_eager():
    model = Forward(lambda m, x, y: nn.functional.cross_entropy(m.a(x), y), a=nn.Linear(8, 4))
    fast, x = wrap(model), torch.randn(2, 8)
    modcache.warmup(fast, x, torch.tensor([0, 1]))
    with pytest.raises(IndexError, match="out of bounds"):
        fast(x, torch.tensor([0, 9]))


@pytest.mark.parametrize("backend", ["native", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_network_and_the_switch_at_the_second_call(backend):
    odd = nn.Conv2d(4, 4, (3, 1), padding=(1, 0))
    crosswise = Forward(lambda m, x: m.norm(x.flatten(2).mT).mT.flatten(1), norm=nn.BatchNorm1d(9))
    model = nn.Sequential(convolutions()[:7], odd, nn.BatchNorm2d(4).eval(), crosswise, nn.Linear(36, 8), Lookup())
    fast = compare(
        model, (130, 4, 6, 6), rounds=2, backend=backend, background=True, tolerances={"rtol": 1e-3, "atol": 1e-4}
    )
    assert {part.backend for part in modcache.report(fast).subgraphs if "backward" in part.name} == {backend}
