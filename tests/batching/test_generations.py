"""Generations that share a batch give the tokens that each gives alone."""

import pytest
import torch
import transformers
from helpers import wrap
from language_models import language_model, prompt
from serving import run_jobs
from text_models import KEY, chat_model, warmed_for_a_server

import torch_modcache as modcache
from torch_modcache.batching.generations import TOKENS_IN_A_PIECE, Generation, GenerationQueue
from torch_modcache.batching.jobs import DONE

pytestmark = pytest.mark.slow
PLENTY = 1 << 30


class Tried:
    def __init__(self, path, model, cache_bytes=PLENTY, chat_bytes=PLENTY):
        self.model, self.run = model, modcache.load(path, KEY)
        self.queue = GenerationQueue(self.run._contents.generator, 1 << 16, cache_bytes, chat_bytes)
        self.rows, self._jobs = [], {}

    def add(self, inputs, count, owner="", **settings):
        settings = {"max_new_tokens": count, "eos_token_id": None, **settings}
        job = Generation(self.run._contents.generator.request(**inputs, **settings), owner)
        job.report = (reports := []).append
        self._jobs[job] = inputs, settings, reports
        self.queue.add(job)
        return job

    def reports(self, job):
        return self._jobs[job][2]

    def rounds(self, count):
        for _ in range(count):
            self.rows += self.queue.round()

    def result(self, job):
        self.rows += run_jobs(self.queue, [])[1]
        *columns, outcome = self.reports(job)
        assert outcome is DONE
        return torch.cat([job.request.head, torch.tensor(columns).T], 1)

    def assert_right(self, *jobs):
        for job in jobs:
            inputs, settings, _ = self._jobs[job]
            torch.manual_seed((settings := dict(settings)).pop("seed", 0))
            expected = self.model.generate(**inputs, **settings)
            assert self.result(job).tolist() == expected.tolist()
        assert modcache.report(self.run).compiled_calls > 0 == modcache.report(self.run).eager_calls


def chat(**limits):
    return Tried(*chat_model()[:2], **limits)


def whole(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def come_and_go(tried):
    jobs = [tried.add(prompt(1, 9), 30), tried.add(prompt(1, 3), 5, repetition_penalty=1.4)]
    tried.rounds(3)
    jobs += [tried.add(prompt(1, 40), 12, do_sample=True, seed=1), tried.add(prompt(1, 4), 25)]
    tried.rounds(4)
    jobs.append(tried.add(prompt(3, 8, 2), 14, do_sample=True, seed=2, eos_token_id=list(range(3, 12))))
    tried.assert_right(*jobs)


def test_rows_join_and_leave_at_any_token():
    come_and_go(tried := chat())
    assert max(tried.rows) == 6 and len(tried.rows) < 40


def sliding_window():
    model = language_model("sliding window", num_hidden_layers=1, sliding_window=7)
    modcache.warmup((fast := wrap(model)).generate, **prompt(1, 4), max_new_tokens=3)
    return model, fast


def without_positions():
    """It counts its padding as tokens."""
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(vocab_size=50, init_std=0.5, forced_eos_token_id=None, encoder_layers=1, **sizes)
    return (model := transformers.BartForCausalLM(config).eval()), warmed_for_a_server(model)


def scaling_past_a_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    rope |= {"original_max_position_embeddings": 30, "factor": 2.0}
    model = language_model("llama", num_hidden_layers=1, max_position_embeddings=60, rope_parameters=rope)
    return model, warmed_for_a_server(model)


@pytest.mark.parametrize("make", [sliding_window, without_positions, scaling_past_a_length])
def test_unusual_models_share_a_batch_only_if_that_changes_nothing(tmp_path, make):
    model, fast = make()
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    come_and_go(tried := Tried(tmp_path / "model.enc", model))
    assert (max(tried.rows) > 3) == (make is sliding_window)  # one of the calls has three rows itself
    first = tried.result(tried.add(prompt(1, 12), 4))
    tried.assert_right(tried.add(whole(torch.cat([first, first[:, :5]], 1)), 4), tried.add(whole(first[:, :13]), 4))


def test_a_long_prompt_is_read_in_pieces_between_the_tokens_of_others():
    tried = chat()
    running, long = tried.add(prompt(1, 5), 20), tried.add(prompt(1, 4 * TOKENS_IN_A_PIECE + 1), 5)
    tried.rounds(1)
    short = tried.add(prompt(1, 6), 3)
    tried.rounds(3)
    assert len(tried.reports(running)) == 5 and tried.reports(short) and not tried.reports(long)
    tried.assert_right(running, long, short)
    assert tried.rows[-1] == 1  # padding to that length would have cost more than a batch of its own


def test_a_failure_or_a_cancellation_ends_one_generation():
    tried = chat()
    beyond = whole(torch.tensor([[3, 10_000]]))
    jobs = [tried.add(inputs, 10) for inputs in (prompt(1, 5), beyond, prompt(1, 7), prompt(1, 900))]
    undrawable = tried.add(prompt(1, 5), 10, do_sample=True, suppress_tokens=range(1000))
    tried.rounds(2)
    jobs[2].is_cancelled = jobs[3].is_cancelled = True
    tried.assert_right(jobs[0])
    assert [type(tried.reports(job)[-1]) for job in (jobs[1], undrawable)] == [IndexError, RuntimeError]
    assert len(tried.reports(jobs[2])) < 6 and tried.reports(jobs[3]) == [DONE]


def test_generations_wait_while_their_caches_would_pass_the_budget():
    tried = chat(cache_bytes=50 * 512)  # a token takes 512 bytes
    tried.assert_right(*[tried.add(prompt(1, 10), 12) for _ in range(5)])
    assert tried.queue.most_tokens == 50 and max(tried.rows) == 2


def test_only_a_prompt_that_repeats_an_earlier_one_goes_on_from_its_cache():
    tried = chat()
    first = tried.result(tried.add(prompt(1, 30), 10, "ada"))
    turn, changed = torch.cat([first, first[:, :7]], 1), first.clone()
    changed[0, 29] += 1
    for ids, owner in ((turn, "bob"), (changed, "ada"), (first[:, :29], "ada")):
        tried.assert_right(tried.add(whole(ids), 5, owner))
        assert tried.queue.recalled == 0
    tried.assert_right(tried.add(whole(turn), 5, "ada"), tried.add(whole(first[:, :30]), 5, "ada"))
    assert tried.queue.recalled == 39 + 29


def test_a_part_of_the_reply_counts_for_nothing():
    tried = chat()
    first = tried.result(tried.add(prompt(1, 30), 10))
    tried.assert_right(tried.add(whole(first[:, :35]), 2))
    assert tried.queue.recalled == 30


def test_earlier_turns_stay_within_their_budget():
    tried, prompts = chat(chat_bytes=100 * 512), [prompt(1, 30) for _ in range(5)]
    for inputs in prompts:
        tried.result(tried.add(inputs, 3))
    assert tried.queue.chats.size == 3 * 32 * 512
    tried.assert_right(tried.add(prompts[0], 3), tried.add(prompts[-1], 3))
    assert tried.queue.recalled == 29


def test_without_a_seed_tokens_have_the_models_chances():
    tried, inputs = chat(chat_bytes=0), prompt(1, 5)
    jobs = [tried.add(inputs, 1, do_sample=True, top_k=4, temperature=0.7) for _ in range(400)]
    drawn = torch.cat([tried.result(job)[:, -1] for job in jobs])
    best = tried.model(**inputs).logits[0, -1].topk(4)
    shares = (drawn == best.indices[:, None]).float().mean(1)
    assert shares.sum() == pytest.approx(1) and (shares - (best.values / 0.7).softmax(0)).abs().max() < 0.07
