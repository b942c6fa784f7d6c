import dataclasses
import json
import re

import pytest

from abele import AbeleError
from abele.server.tool_calls import CallFormat, CallReader
from abele.text.tokenizer import Tokenizer
from tests.abele.text.templates import TOOLS, WITH_TOOLS, chatml
from tests.abele.text.vocabularies import write

PARAMETERS = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
FUNCTIONS = [{"name": "heat", "parameters": PARAMETERS}, {"name": "time"}]
ASKED = {
    "model": "small",
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
}
HEAT, TIME = '{"name": "heat", "arguments": {"unit": "C"}}', '{"name": "time", "parameters": {}}'
BOTH = [("heat", '{"unit": "C"}'), ("time", "{}")]


def when_calling(text):
    return chatml(f"{{% if m.tool_calls %}}{text}{{% else %}}{{{{ m.content }}}}{{% endif %}}", TOOLS)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (WITH_TOOLS, ("<tool_call>", "</tool_call>", 0, True)),
        (
            when_calling("[TOOL_CALLS] [{{ m.tool_calls[0].function | tojson }}]"),
            ("[TOOL_CALLS]", "", 1, True),
        ),
        (
            when_calling('{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {}}'),
            ("", "", 0, True),
        ),
        (chatml(before=TOOLS + "Use <tool_call>."), ("<tool_call>", "</tool_call>", 0, False)),
    ],
    ids=range(4),
)
def test_the_form_of_a_call_is_learned_from_the_template(tmp_path, template, expected):
    form = CallFormat.of(Tokenizer.from_folder(write(tmp_path, chat_template=template)))
    assert (form.opening, form.closing, len(form.special), form.shows_calls) == expected


def test_calls_that_are_not_json_are_refused(tmp_path):
    write(tmp_path, chat_template=when_calling("<function={{ m.tool_calls[0].function.name }}>"))
    with pytest.raises(AbeleError, match="other than JSON"):
        CallFormat.of(Tokenizer.from_folder(tmp_path))


@pytest.mark.parametrize(
    ("ends", "reply", "content", "calls"),
    [
        (("<c>", "</c>"), f"Well <\n<c>\n{HEAT}\n</c>\n<c>{TIME}</c>\n", "Well <", BOTH),
        (("[C]", ""), f"[C] [{HEAT}, {TIME}]", "", BOTH),
        (("", ""), f" {HEAT}\n{TIME}", "", BOTH),
        (("", ""), f"Like {HEAT} ", None, []),
        (("", ""), '{"name": "Ann"}', None, []),
        (("<c>", "</c>"), f"a <c>{HEAT[:-3]}", None, []),
        (("<c>", "</c>"), "a \n<c", None, []),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_a_reply_is_split_alike_however_it_comes(ends, reply, content, calls, size):
    reader = CallReader(*ends, ["heat", "time"])
    early = "".join(reader.push(reply[start : start + size]) for start in range(0, len(reply), size))
    rest, found = reader.finish()
    assert early + rest == (reply if content is None else content)
    assert [tuple(call["function"].values()) for call in found] == calls


def test_a_call_that_is_required_fits_its_function_and_can_be_answered(small, client):
    named = {"type": "function", "function": {"name": "heat"}}
    (choice,) = client.chat.completions.create(tool_choice=named, **ASKED).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "heat")
    arguments = json.loads(call.function.arguments)
    assert arguments in ({"unit": "C"}, {"unit": "F"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "20"}
    messages = [*ASKED["messages"], choice.message.model_dump(), result]
    reply = client.chat.completions.create(tool_choice="required", **ASKED | {"messages": messages})
    assert reply.choices[0].message.tool_calls[0].function.name in ("heat", "time")
    messages[1] = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "heat", "arguments": arguments}}],
    }
    prompt = small.tokenizer.apply_chat_template(messages, ASKED["tools"], add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])


def test_calls_that_the_model_chooses_are_streamed(small, client, monkeypatch):
    text, submit = f"Yes <call>{HEAT}</call><call>{TIME}</call>", small.model.submit

    def scripted(prompt, settings, *more, **options):
        return submit(
            prompt, dataclasses.replace(settings, regex=re.sub("[{}]", r"\\\g<0>", text)), *more, **options
        )

    monkeypatch.setattr(small.model, "submit", scripted)
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **ASKED)]
    calls = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Yes"
    assert [(call.index, (call.function.name, call.function.arguments)) for call in calls] == list(
        enumerate(BOTH)
    )
    assert chunks[-1].finish_reason == "tool_calls"
