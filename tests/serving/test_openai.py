"""OpenAI's routes, with OpenAI's own client, and the text side of ours."""

import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from serving import InThisProcess, eventually
from text_models import KEY, chat_model, embedder, expected_reply, said, texts

import torch_modcache as modcache

pytestmark = pytest.mark.slow
TOKEN = "a token that is not secret"


def client_of(server, token=TOKEN):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=token, max_retries=0)


@pytest.fixture
def chat():
    with InThisProcess(chat_model().path, KEY, TOKEN) as server, client_of(server) as client:
        yield server, client


@pytest.fixture
def embedding():
    with InThisProcess(embedder().path, KEY, TOKEN) as server, client_of(server) as client:
        yield server, client


def test_chat_completions(chat):
    (server, client), messages = chat, said("the quick fox")
    assert [one.id for one in client.models.list()] == [client.models.retrieve("model").id] == ["model"]
    call, expected = {"model": "model", "messages": messages}, expected_reply(chat_model(), messages, max_new_tokens=30)
    answer = client.chat.completions.create(**call, max_tokens=30, temperature=0, n=1, frequency_penalty=0)
    prompt = chat_model().tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
    assert answer.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 30,
        "total_tokens": len(prompt) + 30,
    }
    with client.chat.completions.stream(**call, max_completion_tokens=30, stream_options={"include_usage": True}) as s:
        assert len([event for event in s if event.type == "content.delta"]) > 5
        streamed = s.current_completion_snapshot
    assert (streamed.choices[0].message.content, streamed.usage) == (expected, answer.usage)
    stop = expected[12:16]
    for stream in (False, True):
        stopped = client.chat.completions.create(**call, stop=["never", stop], stream=stream)
        choices = [chunk.choices[0] for chunk in stopped] if stream else stopped.choices
        text = "".join((one.delta if stream else one.message).content for one in choices)
        assert (text, choices[-1].finish_reason) == (expected.split(stop)[0], "stop")
    sampled = [client.chat.completions.create(**call, max_tokens=20, temperature=0.9, seed=n) for n in (1, 1, 2)]
    local = modcache.load(chat_model().path, KEY).chat(messages, max_new_tokens=20, temperature=0.9, seed=1)
    assert [one.choices[0].message.content == local for one in sampled] == [True, True, False]
    server.assert_compiled()


def test_the_next_turn_does_not_read_the_earlier_ones_again(chat):
    (server, client), messages = chat, said("the quick brown fox " * 20)
    first = client.chat.completions.create(model="model", messages=messages, max_tokens=5)
    turn = [*messages, first.choices[0].message, *said([{"type": "text", "text": "hello"}])]
    second = client.chat.completions.create(model="model", messages=turn, max_tokens=9)
    plain = [*messages, {"role": "assistant", "content": first.choices[0].message.content}, *said("hello")]
    assert second.choices[0].message.content == expected_reply(chat_model(), plain, max_new_tokens=9)
    assert (recalled := server.metric("recalled_tokens_total")) >= first.usage.prompt_tokens
    client.chat.completions.create(model="model", messages=turn, max_tokens=1, user="another")
    with modcache.connect(server.address, token=TOKEN) as run:
        run.chat(plain, max_new_tokens=1, user="a third")
    assert server.metric("recalled_tokens_total") == recalled


def test_completions(chat):
    _, model, tokenizer = chat_model()
    prompts, expected = ["the quick", "hello world, how"], []
    for inputs in (tokenizer(text, return_tensors="pt") for text in prompts):
        tokens = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], max_new_tokens=9)[0]
        expected.append(tokenizer.decode(tokens[-9:], skip_special_tokens=True))
    for given in (prompts, tokenizer(prompts)["input_ids"]):
        answer = chat[1].completions.create(model="model", prompt=given, max_tokens=9)
        assert [one.text for one in answer.choices] == expected and answer.usage.completion_tokens == 18
    chunks = chat[1].completions.create(model="model", prompt=prompts[0], max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_what_is_not_honoured_is_refused_by_name(chat):
    (server, client), call = chat, {"model": "model", "messages": said("hello"), "max_tokens": 2}
    tools = [{"type": "function", "function": {"name": "f"}}]
    others = {"n": 2, "logprobs": True, "frequency_penalty": 0.5, "logit_bias": {"5": 1}, "tools": tools, "colour": 1}
    others |= {"response_format": {"type": "json_object"}, "temperature": -1, "max_tokens": 0, "stream": "yes"}
    for name, value in others.items():
        with pytest.raises(openai.BadRequestError, match=name) as caught:
            client.chat.completions.create(**call, extra_body={name: value})
        assert caught.value.param == name
    for name, value in {"seed": 2**70, "stop": 5, "top_k": "many", "messages": None}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            client.chat.completions.create(**call, extra_body={name: value})
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.completions.create(model="model", prompt="hello", logprobs=0)
    with pytest.raises(openai.BadRequestError, match="context of 2048"):
        client.chat.completions.create(**{**call, "max_tokens": 2048}, stream=True)
    with pytest.raises(openai.BadRequestError, match="not packed as an embedder"):
        client.embeddings.create(model="model", input="hello")
    with pytest.raises(openai.NotFoundError, match="only the model model"):
        client.chat.completions.create(**{**call, "model": "gpt-5"})
    with pytest.raises(openai.AuthenticationError), client_of(server, "wrong") as stranger:
        stranger.models.list()
    assert server.metric("batch_rows_count") == 0


def test_embeddings(embedding):
    (server, client), model = embedding, embedder().model
    expected = model.encode(given := texts(100), convert_to_tensor=True)
    for options in ({}, {"encoding_format": "float", "dimensions": 16}):
        answer = client.embeddings.create(model="model", input=given, **options)
        torch.testing.assert_close(torch.tensor([one.embedding for one in answer.data]), expected)
    assert answer.usage.prompt_tokens == sum(map(len, model.tokenizer(given, truncation=True)["input_ids"]))
    for name, value in {"input": [[1, 2]], "dimensions": 8, "encoding_format": "int8"}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            client.embeddings.create(**{"model": "model", "input": "hello", name: value})
    with modcache.connect(server.address, token=TOKEN) as run:
        vectors = model.encode(texts(300), prompt_name="query", convert_to_tensor=True)
        torch.testing.assert_close(run.encode(texts(300), prompt_name="query"), vectors)
        torch.testing.assert_close(run.encode(given[3]), expected[3])
        assert not hasattr(run, "chat") and len(run.encode([])) == 0
        with pytest.raises(modcache.InputMismatchError, match="prompt_name"):
            run.encode("hello", prompt_name="other")
    server.assert_compiled()


def all_at_once(server, call, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        with server.held_up():
            results = pool.map(call, arguments)
            eventually(lambda: server.service._worker._inbox.qsize() == len(arguments))
        return list(results)


def test_callers_of_an_embedder_share_batches(embedding):
    with modcache.connect((server := embedding[0]).address, token=TOKEN) as run:
        vectors = torch.stack(all_at_once(server, run.encode, texts(24)))
    torch.testing.assert_close(vectors, embedder().model.encode(texts(24), convert_to_tensor=True))
    server.assert_compiled()
    assert server.metric("batch_rows_sum", kind="call") == 24 and server.metric("batch_rows_count") < 6


def test_chats_share_a_batch(chat):
    with modcache.connect((server := chat[0]).address, token=TOKEN) as run:
        replies = all_at_once(server, lambda text: run.chat(said(text), max_new_tokens=20), texts(8))
        assert replies == [expected_reply(chat_model(), said(text), max_new_tokens=20) for text in texts(8)]
        assert server.metric("batch_rows_count") < 35
        server.assert_compiled()
        assert "".join(run.chat(said(texts(1)[0]), max_new_tokens=20, stream=True)) == replies[0]
        with pytest.raises(modcache.InputMismatchError, match="num_beams"):
            run.chat(said("hello"), num_beams=2)


def test_metrics_and_the_log_hold_no_text_of_a_callers(chat, caplog):
    (server, client), bearer = chat, {"Authorization": f"Bearer {TOKEN}"}
    with caplog.at_level(logging.INFO, "torch_modcache.server"):
        usage = client.chat.completions.create(model="model", messages=said("my secret"), max_tokens=4).usage
        assert [server.ask(path, None, bearer)[0] for path in ("/v2/models/secret", "/secret")] == [404, 404]
        assert server.ask("/metrics")[0] == 401
        page = server.send("/metrics", None, bearer).getresponse().read().decode()
    lines = [record.message for record in caplog.records if record.name == "torch_modcache.server"]
    assert len(lines) == 5 and lines[0].startswith("route=/v1/chat/completions status=200 ms=")
    assert lines[0].endswith(f"prompt_tokens={usage.prompt_tokens} new_tokens=4")
    assert 'modcache_requests_total{route="/v1/chat/completions",status="200"} 1.0' in page
    assert "modcache_generated_tokens_total 4.0" in page and "secret" not in page + "".join(lines)
