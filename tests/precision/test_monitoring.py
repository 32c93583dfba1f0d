"""A lowered precision is measured on real calls, and the choice of layers follows the data."""

import math
import threading
from collections import Counter

import pytest
import torch
import transformers
from fuzzing import KEY
from helpers import ALL_BUT_DRAWS, Forward, compiled_call, counts, forget_process_state, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.precision import monitor as precision_monitor

ZEROS = torch.zeros(32, 32)


def tabular():
    """Its first feature is in the thousands, and has small weights to match."""
    layers = [nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8, bias=False)]
    layers[0].weight[:, 0] /= 3000
    return nn.Sequential(*layers).eval()


def rows(scale=3000.0):
    return torch.randn(32, 32) * torch.tensor([scale, *[1.0] * 31])


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def layers(fast):
    return list(modcache.report(fast).precision.layers.values())


@pytest.fixture
def measurements(monkeypatch):
    made, measure = [], precision_monitor._measured
    monkeypatch.setattr(precision_monitor, "_measured", lambda *given: made.append(1) or measure(*given))
    return made


@pytest.mark.slow
def test_a_warm_up_on_zeros_does_not_decide_for_real_rows(tmp_path):
    model, x = tabular(), rows()
    modcache.warmup(fast := modcache.wrap(model, precision="int8"), ZEROS)
    assert layers(fast) == ["int8"] * 3
    forget_process_state()
    (fast := modcache.wrap(model, precision="int8"))(x)
    assert math.isnan(modcache.report(fast).precision.error) and "not measured yet" in repr(modcache.report(fast))
    for _ in range(3):
        assert error(fast(x), model(x)) < 0.12
        modcache.wait(fast)
    for _ in range(10):
        true_error = error(compiled_call(fast, x), model(x))
    assert modcache.report(fast).precision.error == pytest.approx(true_error) and 1e-3 < true_error < 0.12
    assert layers(fast) == ["bf16", "int8", "int8"] and counts(fast)[0] == 0

    forget_process_state()
    modcache.warmup(fast := modcache.wrap(model, precision="int8"), x)
    assert modcache.report(fast).precision.error == pytest.approx(true_error) and counts(fast) == (0, 0)
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    assert error(modcache.load(tmp_path / "model.enc", KEY)(x), model(x)) == pytest.approx(true_error)


def test_measuring_fades(measurements):
    modcache.warmup(fast := wrap(tabular(), precision="int8"), x := rows(1))
    measurements.clear()
    for _ in range(300):
        fast(x)
    assert len(measurements) == 4 and modcache.report(fast).compiled_calls == 300


def test_one_odd_call_is_answered_exactly_and_a_second_widens():
    modcache.warmup(fast := wrap(model := tabular(), precision="int8"), x := rows(1))
    for _ in range(20):
        compiled_call(fast, x)
    assert torch.equal(fast(odd := rows()), model(odd)) and "over the limit" in reasons(fast, "eager")[-1]
    assert modcache.report(fast).precision.error > 0.12
    compiled_call(fast, x)
    assert layers(fast) == ["int8"] * 3 and modcache.report(fast).precision.error < 0.05
    assert error(compiled_call(fast, odd), model(odd)) < 0.12 and layers(fast) == ["bf16", "int8", "int8"]


def test_an_odd_warm_up_does_not_widen_for_ever():
    modcache.warmup(fast := wrap(model := tabular(), precision="int8"), odd := rows())
    for x, first_layer in ((odd, "bf16"), (rows(1), "int8")):
        forget_process_state()
        fast = wrap(model, precision="int8")
        for _ in range(40):
            assert error(fast(x), model(x)) < 0.12
        assert layers(fast)[0] == first_layer and counts(fast) == (0, first_layer == "int8")
    assert error(fast(odd), model(odd)) < 0.12


def test_like_data_starts_no_search_for_a_narrower_choice(monkeypatch):
    modcache.warmup(fast := wrap(tabular(), precision="int8"), rows())
    searches = []
    monkeypatch.setattr(precision_monitor, "widened", lambda *given: searches.append(given))
    for _ in range(40):
        compiled_call(fast, rows())
    assert layers(fast) == ["bf16", "int8", "int8"] and not searches


def test_data_of_a_known_scale_is_caught_by_a_later_measurement():
    model, even, uneven = tabular(), torch.randn(32, 32) * 3000, rows()
    even, uneven = (x * (9000 / x.abs().max()) for x in (even, uneven))
    modcache.warmup(fast := wrap(model, precision="int8"), even)
    compiled_call(fast, even)
    for _ in range(12):
        result = fast(uneven)
    assert error(result, model(uneven)) < 0.12 and layers(fast)[0] == "bf16"


def test_new_weights_are_measured_at_once():
    model, x = nn.Sequential(*[nn.Linear(32, 32) for _ in range(3)]).eval(), rows()
    modcache.warmup(fast := wrap(model, precision="int8"), x)
    compiled_call(fast, x)
    model[0].weight.data[:, 0] /= 3000
    assert error(compiled_call(fast, x), model(x)) < 0.12 and layers(fast) == ["bf16", "int8", "int8"]


def test_threads_agree_on_a_new_choice():
    modcache.warmup(fast := wrap(model := tabular(), precision="int8"), ZEROS)
    x, errors = rows(), []

    @torch.no_grad()
    def serve():
        errors.extend(error(fast(x), model(x)) for _ in range(5))

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(errors) == 20 and max(errors) < 0.12 and compiled_call(fast, x) is not None


def test_a_measured_call_has_its_effects_once_and_raises_as_the_model_does():
    def forward(self, ids):
        self.calls += 1
        return self.out(self.table(ids)) + torch.rand(1)

    model = Forward(forward, table=nn.Embedding(100, 64), out=nn.Linear(64, 64), calls=nn.Buffer(torch.zeros(())))
    modcache.warmup(fast := wrap(model, precision="int8"), ids := torch.arange(4))
    with pytest.raises(IndexError):
        fast(ids + 1000)
    draws = []
    for run in (model, lambda ids: compiled_call(fast, ids, share=ALL_BUT_DRAWS)):
        torch.manual_seed(0)
        model.calls.zero_()
        run(ids)
        draws.append(torch.rand(1))
        assert model.calls == 1
    assert draws[0] == draws[1]


def test_results_at_padding_do_not_count():
    def forward(self, x, attention_mask):
        return self.net(x)

    x, mask = torch.stack([rows(1), rows()]), torch.tensor([[1], [0]]).expand(2, 32).contiguous()
    modcache.warmup(fast := wrap(Forward(forward, net=tabular()), precision="int8"), x, attention_mask=mask)
    assert layers(fast) == ["int8"] * 3
    modcache.warmup(fast, x, attention_mask=torch.ones_like(mask))
    assert layers(fast)[0] == "bf16"


def test_check_does_not_count_padding_either():
    def forward(self, x, attention_mask):
        return self.net(x)

    x, mask = torch.stack([rows(1), rows(30000)]), torch.tensor([[1], [0]]).expand(2, 32).contiguous()
    model = Forward(forward, net=tabular())
    tame = torch.stack([rows(1), rows(1)])  # the first run of a program is compared everywhere, padding included
    modcache.warmup(fast := wrap(model, precision="int8", check=True), tame, attention_mask=mask)
    result, exact = compiled_call(fast, x, attention_mask=mask), model(x, mask)
    assert error(result[0], exact[0]) < 0.05 and error(result, exact) > 0.25


@pytest.mark.slow
def test_minilm_on_short_texts_stays_int8():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model, tokenizer = (kind.from_pretrained(name) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    except OSError:
        pytest.skip("the model cannot be downloaded")
    texts = ["Hi", "The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    modcache.warmup(fast := wrap(model, precision="int8"), **batch)
    assert Counter(layers(fast)) == {"int8": 37, "int8 weights": 2}
    ours, theirs = ((run(**batch)[0] * batch.attention_mask[..., None]).sum(1) for run in (fast, model))
    assert torch.cosine_similarity(ours, theirs).min() > 0.995 and modcache.report(fast).compiled_calls == 1


@pytest.mark.parametrize(
    ("make", "precision", "cause"),
    [
        (lambda: tabular()[:1], "int8", "over 12%"),
        (lambda: nn.Conv1d(32, 8, 3), "int4", "does not fit"),
        (lambda: nn.Conv1d(32, 32, 3, groups=4), "int8", "does not fit"),
    ],
)
def test_a_warning_when_most_arithmetic_is_wider(make, precision, cause):
    with pytest.warns(modcache.ModcacheWarning, match=f"100% of the layers' arithmetic is not at .*{cause}"):
        modcache.warmup(wrap(make(), precision=precision), rows())


@pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")
def test_pack_warns_of_a_choice_that_no_real_input_has_tried(tmp_path):
    model, path = tabular(), tmp_path / "model.enc"
    for cause in ("only on constant inputs", "not been measured in this one"):
        (fast := wrap(model, precision="int8"))(ZEROS)
        with pytest.warns(modcache.ModcacheWarning, match=cause):
            modcache.pack(fast, path, KEY)
    modcache.warmup(fast, x := rows())
    modcache.pack(fast, path, KEY)
    assert error(modcache.load(path, KEY)(x), model(x)) < 0.12


@pytest.mark.filterwarnings("ignore:most calls of the model run eagerly")
def test_cached_only_keeps_its_choice_and_answers_exactly_meanwhile():
    modcache.warmup(wrap(model := tabular(), precision="int8"), x := rows(1))
    modcache.warmup(fast := wrap(model, precision="int8", cached_only=True), x)
    for _ in range(2):
        assert torch.equal(fast(odd := rows()), model(odd))
    for _ in range(3):
        fast(x)
    assert error(compiled_call(fast, x), model(x)) < 0.05 and layers(fast) == ["int8"] * 3
