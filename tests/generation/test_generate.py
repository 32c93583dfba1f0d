"""`generate` of a wrapped model, with its cache growing in place."""

import pytest
import torch
import transformers
from helpers import ALL_BUT_DECODING, assert_compiled, counts, fail_after, forget_process_state, wrap
from language_models import GREEDY, IS_VERSION_4, NAMES, language_model, prompt, with_cache

import torch_modcache as modcache
from torch_modcache.executor import growing, sized_plan
from torch_modcache.planning import tracing_process


def assert_same(fast, model, *args, **options):
    before, results = modcache.report(fast).compiled_calls, []
    for one in (fast, model):
        torch.manual_seed(0)
        results.append(one.generate(*args, **{**GREEDY, **options}, return_dict_in_generate=True, output_scores=True))
    assert torch.equal(results[0].sequences, results[1].sequences) and modcache.report(fast).compiled_calls > before
    assert_compiled(fast, ALL_BUT_DECODING)
    torch.testing.assert_close(results[0].scores, results[1].scores, rtol=1e-4, atol=1e-4)
    return results


@pytest.fixture
def copies(monkeypatch):
    """The lengths with which a cache has first been seen in a new buffer."""
    lengths, take_views = [], growing._Buffer.take_views

    def noting(self):
        storage = self._storage
        take_views(self)
        lengths.extend([self.tensors[0].shape[2]] * (self._storage != storage))

    monkeypatch.setattr(growing._Buffer, "take_views", noting)
    return lengths


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_architecture(name, copies):
    fast = wrap(model := language_model(name), strict=True)
    assert_same(fast, model, **prompt(1, 9))
    copies.clear()
    assert_same(fast, model, **prompt(1, 13))
    assert 0 < len(copies) <= 2


@pytest.mark.slow
def test_a_cache_is_copied_ever_more_rarely(copies):
    fast = wrap(model := language_model("llama"), strict=True)
    assert_same(fast, model, **prompt(1, 5), max_new_tokens=200, min_new_tokens=200)
    assert copies == [6, 71, 135, 202]


@pytest.mark.slow
def test_one_warmup_covers_every_length_and_batch_size():
    modcache.warmup((fast := wrap(model := language_model("llama"), strict=True)).generate, **prompt(1, 4), **GREEDY)
    work = counts(fast)
    forget_process_state()
    for rows, length, padding in [
        (1, 1, 0),
        (4, 1, 0),
        (1, 5, 2),
        (1, 2, 0),
        (1, 40, 0),
        (2, 2, 0),
        (5, 9, 3),
        (16, 16, 1),
    ]:
        assert_same(fast, model, **prompt(rows, length, padding))
    chat(fast, model, [6, 4, 9])
    assert counts(fast) == work and modcache.report(fast).eager_calls == 0


@pytest.mark.slow
@pytest.mark.lengthy
def test_one_warmup_covers_a_sliding_window_from_every_side():
    model = language_model("sliding window", sliding_window=24, num_hidden_layers=1)
    modcache.warmup((fast := wrap(model, strict=True)).generate, **prompt(1, 4), **GREEDY)
    work = counts(fast)
    for length in (3, 15, 22, 23, 24, 25, 60):
        for rows, padding in [(1, 0), (1, 1), (4, 0), (2, 2)]:
            assert_same(fast, model, **prompt(rows, length, padding), max_new_tokens=4, min_new_tokens=4)
    chat(fast, model, [5, 2, 30, 4])
    assert counts(fast) == work and modcache.report(fast).eager_calls == 0


def chat(fast, model, turns, new_cache=lambda config: transformers.DynamicCache(config=config)):
    ids, caches = torch.empty(1, 0, dtype=torch.long), [new_cache(model.config) for _ in range(2)]
    for turn in turns:
        ids = torch.cat([ids, prompt(1, turn)["input_ids"]], 1)
        options = {"attention_mask": torch.ones_like(ids), **GREEDY}  # or a pad token among the answers would be hidden
        ours, ids = (
            one.generate(ids, **with_cache(own), **options) for one, own in zip((fast, model), caches, strict=True)
        )
        assert torch.equal(ours, ids)


@pytest.mark.slow
def test_a_warmup_leaves_the_cache_and_the_streamer_alone():
    fast, cache = wrap(model := language_model("llama"), strict=True), transformers.DynamicCache()
    streamer, processors = transformers.TextIteratorStreamer(None), transformers.LogitsProcessorList()
    modcache.warmup(
        fast.generate, **prompt(1, 4), **GREEDY, **with_cache(cache), streamer=streamer, logits_processor=processors
    )
    assert not cache.get_seq_length() and streamer.text_queue.empty()
    work = counts(fast)
    chat(fast, model, [9, 3, 6], lambda _: transformers.DynamicCache())
    assert counts(fast) == work and modcache.report(fast).eager_calls == 0


@pytest.mark.slow
def test_a_chat_carries_its_cache_and_needs_three_plans():
    fast = wrap(model := language_model("llama"), strict=True)
    ids = prompt(1, 6)["input_ids"]
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for turn in (4, 9, 2, 7):
        pairs = zip((fast, model), caches, strict=True)
        ours, theirs = (one.generate(ids, **with_cache(cache), **GREEDY) for one, cache in pairs)
        assert torch.equal(ours, theirs)
        for our, their in zip(caches[0].layers, caches[1].layers, strict=True):
            torch.testing.assert_close(our.keys, their.keys, check_stride=True)
            assert our.values.untyped_storage().nbytes() == our.values.nbytes and our.values._base is None
        ids = torch.cat([ours, prompt(1, turn)["input_ids"]], 1)
    assert counts(fast)[0] == 3
    assert_compiled(fast, ALL_BUT_DECODING)


class Keeper:
    """Holds on to every state of a cache, and changes the cache and the previous state in place."""

    def __init__(self, cache, part):
        self.cache, self.part, self.kept = cache, part, []

    def __call__(self, *_):
        self.cache.layers[1].keys.mul_(0.9)
        if self.kept:
            self.kept[-1].add_(1)
        self.kept.append(self.part(self.cache.layers[1].keys))


@pytest.mark.slow
def test_earlier_states_of_the_cache_share_no_memory_with_it():
    fast, inputs = wrap(model := language_model("llama"), strict=True), prompt(1, 5)
    for part in (lambda keys: keys, lambda keys: keys[:, :, -2:], torch.Tensor.detach):
        keepers = [Keeper(transformers.DynamicCache(config=model.config), part) for _ in range(2)]
        results = []
        for one, keeper in zip((fast, model), keepers, strict=True):
            with one.register_forward_hook(keeper):
                results.append(one.generate(**inputs, **GREEDY, **with_cache(keeper.cache)))
        assert torch.equal(*results)
        torch.testing.assert_close(keepers[0].kept, keepers[1].kept, rtol=1e-4, atol=1e-4)
        memory = [sum(one.untyped_storage().nbytes() for one in keeper.kept) for keeper in keepers]
        assert memory[0] < 5 * memory[1]
    assert modcache.report(fast).eager_calls == 2


@pytest.mark.slow
def test_a_logits_processor_finds_the_cache_laid_out_as_in_eager():
    def generate(one):
        def weaken(ids, scores):
            cache.layers[0].values.reshape(-1).mul_(0.5)
            return scores

        cache = transformers.DynamicCache(config=model.config)
        return one.generate(**inputs, **GREEDY, **with_cache(cache), logits_processor=[weaken]), cache.layers[0].values

    fast, inputs = wrap(model := language_model("llama", num_hidden_layers=1), strict=True), prompt(1, 5)
    torch.testing.assert_close(generate(fast), generate(model), rtol=1e-4, atol=1e-4)
    assert modcache.report(fast).compiled_calls == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "min_new_tokens": 0, "eos_token_id": list(range(20))},
        {"suppress_tokens": list(range(9, 30)), "begin_suppress_tokens": list(range(30, 48)), "min_new_tokens": 4},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 1.5},
        {"cache_implementation": "static", **({} if IS_VERSION_4 else {"max_cache_len": 600})},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_of_decoding(options):
    fast, inputs = wrap(model := language_model("llama"), strict=True), prompt(1, 7)
    for _ in range(2):
        fast.generate(**inputs, **{**GREEDY, **options})
    assert_same(fast, model, **inputs, **options)


@pytest.mark.slow
def test_a_device_fails_between_two_layers_of_a_token(npu):
    fast = wrap(model := language_model("llama"), devices=[npu.name, "cpu"], strict=True)
    assert_same(fast, model, **prompt(1, 5))
    fail_after(npu, 17)
    assert_same(fast, model, **prompt(1, 6))
    assert {part.device for part in modcache.report(fast).subgraphs} == {"cpu"}


@pytest.mark.slow
def test_a_padded_batch_with_shared_heads_and_default_options():
    fast = modcache.wrap(model := language_model("llama"))
    fast.generate(**prompt(3, 5, 2), **GREEDY)
    modcache.wait(fast)
    for length in (7, 140):
        assert_same(fast, model, **prompt(3, length, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda model, cache: setattr(cache.layers[0].keys, "data", -cache.layers[0].keys),
        lambda model, cache: setattr(cache.layers[0], "values", -cache.layers[0].values),
        lambda model, cache: model.lm_head.weight.data.neg_(),
    ],
    ids=["data", "tensor", "weight"],
)
def test_a_change_between_two_tokens(change):
    def generate(one):
        def hook(*_):
            if cache.get_seq_length() in (9, 12):
                change(model, cache)

        cache = transformers.DynamicCache(config=model.config)
        with one.register_forward_hook(hook):
            return one.generate(**inputs, **GREEDY, **with_cache(cache)), cache.layers[0].keys

    fast, inputs = wrap(model := language_model("llama", num_hidden_layers=1), freeze=True, strict=True), prompt(1, 5)
    torch.testing.assert_close(generate(fast), generate(model), rtol=1e-4, atol=1e-4)
    assert modcache.report(fast).compiled_calls == 10


@pytest.mark.slow
def test_without_the_library_a_cache_is_copied(monkeypatch, copies):
    monkeypatch.setattr(sized_plan, "why_missing", lambda: "it is not built")
    fast = wrap(model := language_model("sliding window", num_hidden_layers=1), backend="eager", strict=True)
    assert_same(fast, model, **prompt(1, 9))
    assert not copies


@pytest.mark.slow
def test_a_warm_up_with_default_options_traces_side_by_side_and_covers_other_sizes(monkeypatch):
    forks, start = [], tracing_process.start
    monkeypatch.setattr(tracing_process, "start", lambda *args: forks.append(args) or start(*args))
    fast = modcache.wrap(model := language_model("llama"), cache=False)
    modcache.warmup(fast.generate, **prompt(1, 4), **GREEDY)
    traces = modcache.report(fast).traces
    for inputs in (prompt(1, 7), prompt(4, 6, 2), prompt(2, 1)):
        assert_same(fast, model, **inputs)
    assert len(forks) >= traces - 2 > 0
    assert (modcache.report(fast).traces, modcache.report(fast).eager_calls) == (traces, 0)
