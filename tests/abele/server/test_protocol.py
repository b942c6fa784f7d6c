"""The `openai` client gets the replies that transformers gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.abele.server.requests import CHAT, fetch, metric

# The client warns of the older endpoint, which evaluation tools still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MESSAGES = [{"role": "user", "content": "Héllo"}]
GREEDY = {"model": "small", "temperature": 0, "max_tokens": 8}


def greedy(small, prompt, reference=None):
    with torch.no_grad():
        tokens = (reference or small.reference).generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=8, do_sample=False
        )
    return small.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def prompt_of(small, messages):
    return small.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_chat_streamed_or_not(small, client):
    prompt = prompt_of(small, MESSAGES)
    whole = client.chat.completions.create(messages=MESSAGES, **GREEDY)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (greedy(small, prompt), "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 8)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=MESSAGES, **options, **GREEDY)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 8)


def test_an_adapter_is_chosen_by_its_name(small, client):
    assert [model.id for model in client.models.list()] == ["models/small", "tuned"]
    assert client.models.retrieve("models/small").id == "models/small"
    reply = client.completions.create(prompt=[5, 6, 7], **GREEDY | {"model": "tuned"})
    assert reply.choices[0].text == greedy(small, [5, 6, 7], small.adapted) != greedy(small, [5, 6, 7])
    with pytest.raises(openai.NotFoundError, match="There is no model"):
        client.completions.create(prompt="a", model=str(small.root / "model"))


def test_each_prompt_of_a_list_has_its_own_replies(small, client):
    reply = client.completions.create(prompt=["ab", "cde"], n=2, echo=True, **GREEDY)
    expected = [text + greedy(small, small.tokenizer.encode(text)) for text in ("ab", "ab", "cde", "cde")]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 32)
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=["ab", "cde"], n=2, echo=True, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_seed_repeats_replies_that_differ_from_each_other(client):
    def texts():
        reply = client.chat.completions.create(
            model="small", n=3, seed=-1, temperature=1.5, **CHAT | {"max_tokens": 9}
        )
        return [choice.message.content for choice in reply.choices]

    assert texts() == texts() and len(set(texts())) == 3


@pytest.mark.parametrize(("most", "bias"), [(0, {}), (1, {}), (1, {"257": 100})], ids=["none", "one", "end"])
def test_a_prompt_is_scored_as_evaluation_tools_ask(small, client, most, bias):
    tokens = small.tokenizer.encode("aé</s>b")
    options = {"echo": True, "logprobs": 2, "max_tokens": most, "logit_bias": bias}
    scores = client.completions.create(prompt="aé</s>b", **GREEDY | options).choices[0].logprobs
    with torch.no_grad():
        expected = small.reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
    assert len(scores.tokens) == len(tokens) + most
    assert scores.tokens[:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", "</s>", "b"]
    assert scores.text_offset == [0, 1, 1, 2, 6, 7][: 5 + most]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:5] == pytest.approx(expected[range(4), tokens[1:]].tolist(), abs=0.02)
    best = [max(top.values()) for top in scores.top_logprobs[1:5]]
    assert best == pytest.approx(expected[:4].max(-1).values.tolist(), abs=0.02)


def test_a_chats_log_probabilities_spell_its_text(client):
    options = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3} | GREEDY
    (choice,) = client.chat.completions.create(**options).choices
    content = choice.logprobs.content
    assert (
        bytes(b for token in content for b in token.bytes).decode(errors="replace") == choice.message.content
    )
    assert all(
        len(token.top_logprobs) == 3 and token.top_logprobs[0].token == token.token for token in content
    )
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(stream=True, **options)]
    assert [token.token for chunk in chunks if chunk for token in chunk.content] == [t.token for t in content]


def test_a_reply_is_held_to_a_format_and_ends_at_a_stop_string(client):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}},
    }
    reply = client.chat.completions.create(model="small", messages=MESSAGES, response_format=wanted)
    assert json.loads(reply.choices[0].message.content) in ({"a": True}, {"a": False})
    (choice,) = client.completions.create(
        prompt="a", stop="cd", extra_body={"regex": "abcdef"}, **GREEDY
    ).choices
    assert (choice.text, choice.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"audio": {"voice": "a"}}, "'audio' is not a parameter"),
        ({"store": True}, "'store' is supported only as false"),
        ({"stream_options": {"include_usage": True}}, "needs 'stream'"),
        ({"temperature": "1"}, "'temperature' must be a number"),
        ({"temperature": 2.5}, "can be at most 2"),
        ({"temperature": float("nan")}, "NaN"),
        ({"n": True}, "'n' must be a whole number"),
        ({"n": 65}, "can be at most 64"),
        ({"max_tokens": 0}, "'max_tokens' must be at least 1"),
        ({"top_logprobs": 1}, "needs 'logprobs'"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"stop": [1]}, "'stop'"),
        ({"regex": "("}, "regex"),
        ({"response_format": {"type": "xml"}}, "'response_format.type'"),
        ({"messages": []}, "'messages'"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "'messages[0].role'"),
        ({"messages": [{"role": "user", "content": None}]}, "'messages[0].content' is required"),
        ({"messages": [{"role": "user", "content": "a", "audio": {}}]}, "'messages[0].audio'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "too long"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "too long: it has 90"),
        ({"tool_choice": "required"}, "'tool_choice'"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "'strict'"),
        ({"prompt": [1, "a"]}, "'prompt'"),
        ({"prompt": [[1], [9999]]}, "9999"),
        ({"prompt": []}, "empty"),
        ({"prompt": "a", "suffix": "b"}, "'suffix'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(url, change, named):
    is_chat = "prompt" not in change
    response = fetch(url, f"/v1/{'chat/' * is_chat}completions", CHAT | change if is_chat else change)
    error = json.loads(response.text)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"] and error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [("/v1/embeddings", {}, 404), ("/v1/completions", None, 405), ("/v1/completions", b"[" * 10**5, 400)],
    ids=range(3),
)
def test_any_other_error_has_the_same_shape(url, path, body, status):
    response = fetch(url, path, body)
    assert (response.status, json.loads(response.text)["error"]["type"]) == (status, "invalid_request_error")


def test_clients_at_once_get_their_own_replies_and_are_counted(small, url, client):
    def ask(number):
        assert fetch(url, "/v1/completions", b"{").status == 400
        return client.completions.create(prompt=[number, 9], **GREEDY).choices[0].text

    before = metric(url, "prompt_tokens_total"), metric(url, 'requests_total{status="400"}')
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == [greedy(small, [number, 9]) for number in range(8)]
    after = metric(url, "prompt_tokens_total"), metric(url, 'requests_total{status="400"}')
    assert after == (before[0] + 16, before[1] + 8)
