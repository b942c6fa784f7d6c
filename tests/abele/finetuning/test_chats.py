"""Each reply is learned after the prompt that generation would give it."""

from datetime import datetime

import numpy as np
import pytest
import transformers

from abele import AbeleError
from abele.finetuning.chats import examples_of
from abele.finetuning.records import read_record
from abele.text.tokenizer import Tokenizer
from tests.abele.adapters import chat
from tests.abele.text.templates import (
    CALLS,
    ONLY_LAST_REASONS,
    WITH_TOOLS,
    WITHOUT_REASONING,
    chatml,
    system_in_last_question,
)
from tests.abele.text.vocabularies import NAMED, write

CHAT = [{"role": "system", "content": "SYS"}, *chat("Q1", "<think>x</think>A1", "Q2", "A2")]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
WHOLE = "<think>x</think>A1{0} & A2{0}"


def labelled(label, end, asking):
    turns = f"{{% for m in messages %}}{label}{end}{{% endfor %}}"
    return f"{turns}{{% if add_generation_prompt %}}{asking}{{% endif %}}"


# A template, the text that must count in the two replies, and how many windows that takes.
SHAPES = {
    "chatml": (chatml(), WHOLE.format("<|im_end|>"), 1),
    "system moves": (system_in_last_question(""), WHOLE.format("</s>"), 2),
    "system moves, space": (system_in_last_question(" "), " <think>x</think>A1</s> &  A2</s>", 2),
    "old reasoning dropped": (ONLY_LAST_REASONS, WHOLE.format("<|im_end|>"), 2),
    "all reasoning dropped": (chatml(WITHOUT_REASONING), WHOLE.format("<|im_end|>"), 2),
    "prompt opens reasoning": (
        chatml(WITHOUT_REASONING, opening="<think>\n"),
        "x</think>A1<|im_end|> & A2<|im_end|>",
        2,
    ),
    "prompt has another header": (
        labelled("{{ m.role }}: {{ m.content }}", "</s>", "Now reply:\n"),
        WHOLE.format("</s>"),
        2,
    ),
    "two end tokens": (chatml(end="[/INST]\n</s>\n<s>"), WHOLE.format("[/INST]\n</s>"), 1),
    "ends only the chat": (
        chatml() + "{% if not add_generation_prompt %}</s>{% endif %}",
        WHOLE.format("<|im_end|>"),
        1,
    ),
    "end token is no stop": (chatml(end="[/INST]"), WHOLE.format("[/INST]"), 1),
    "no end token": (
        labelled("{{ m.role }}:\n{{ m.content }}", "\n\n", "assistant:\n"),
        WHOLE.format("</s>"),
        2,
    ),
    "token crosses the prompt's end": (
        labelled("{{ m.role }} {{ m.content }}", "</s>", "assistant "),
        WHOLE.format("</s>"),
        2,
    ),
    "always asks": (chatml().replace("add_generation_prompt", "true"), WHOLE.format("<|im_end|>"), 1),
    "never asks": (
        chatml().replace("add_generation_prompt", "false"),
        "<|im_start|>assistant\n<think>x</think>A1<|im_end|> & <|im_start|>assistant\nA2<|im_end|>",
        1,
    ),
    "counts the messages": (chatml(before="{{ messages | length }}"), WHOLE.format("<|im_end|>"), 2),
    "keeps the last two": (
        chatml().replace("in messages", "in messages[-2:]"),
        WHOLE.format("<|im_end|>"),
        2,
    ),
    "changes the text": (
        chatml("{{ m.content | replace('A', 'B') }}"),
        WHOLE.format("<|im_end|>").replace("A", "B"),
        1,
    ),
}


def learned(folder, record):
    """The tokens before each run of counted ones, that run's text, and how many examples there are."""
    tokenizer = Tokenizer.from_folder(folder)
    stops = [*tokenizer.encode("</s>"), *tokenizer.encode("<|im_end|>")]
    examples = examples_of(read_record(record, "here").content, tokenizer, stops, datetime.now())
    prompts, replies = [], []
    for example in examples:
        for start, end in np.flatnonzero(np.diff(example.counted, prepend=0, append=0)).reshape(-1, 2):
            prompts.append(example.tokens[:start].tolist())
            replies.append(b"".join(map(tokenizer.token_bytes, example.tokens[start:end].tolist())).decode())
    return prompts, " & ".join(replies), len(examples)


def prompts_of(folder, messages, ends, **more):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        reference.apply_chat_template(messages[:end], add_generation_prompt=True, **more)["input_ids"]
        for end in ends
    ]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_reply_counts_whole_after_its_own_prompt(tmp_path, shape, kind):
    template, replies, windows = SHAPES[shape]
    # A template's own line ends are kept only inside an expression.
    template = template.replace("%}\n", "%}{{ '\\n' }}")
    write(tmp_path, kind, chat_template=template, tokenizer_class="LlamaTokenizer", **NAMED)
    prompts, text, count = learned(tmp_path, CHAT)
    assert (prompts, text) == (prompts_of(tmp_path, CHAT, [2, 4]), replies)
    assert count <= windows


def test_without_a_template_a_reply_gains_the_end_token(tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(write(tmp_path, "pieces", **NAMED))
    assert learned(tmp_path, chat("Hi ther", "e")) == ([reference.encode("Hi ther")], "e</s>", 1)


def test_a_reply_of_weight_0_or_with_no_text_is_only_read(tmp_path):
    messages = chat("Q1", "A1", "Q2", "", "Q3", "A3", "Q4")
    record = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    write(tmp_path, chat_template=chatml())
    assert learned(tmp_path, record) == (prompts_of(tmp_path, messages, [5]), "A3<|im_end|>", 1)


def test_tools_and_their_calls_are_learned(tmp_path):
    write(tmp_path, chat_template=WITH_TOOLS)
    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [
        *chat("Q1"),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "7", "tool_call_id": "1", "name": "f"},
        {"role": "assistant", "content": "It is <|im_end|>."},
    ]
    call = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    assert learned(tmp_path, {"messages": messages, "tools": tools}) == (
        prompts_of(tmp_path, messages, [1, 3], tools=tools),
        f"{call}<|im_end|> & It is <|im_end|>.<|im_end|>",
        1,
    )


@pytest.mark.parametrize(
    ("template", "reply", "message"),
    [
        (chatml(), {"content": None, "tool_calls": [CALL]}, 'Message 2 has "tool_calls", which'),
        (None, {"tool_calls": [CALL]}, '"tool_calls"'),
        (chatml(), {"reasoning_content": "x"}, '"(thinking|reasoning_content)"'),
        (chatml(), {"loss": False}, '"loss"'),
        (
            chatml(CALLS + "{{ '' if m.tool_calls else m.content }}"),
            {"tool_calls": [CALL]},
            "leaves out the content",
        ),
        ("{{ messages[0].content }}", {}, "leaves out the assistant's replies"),
        (labelled("</s>{{ m.content }}", "</s>", ""), {}, "where generation would stop"),
    ],
)
def test_what_the_template_would_lose_is_refused(tmp_path, template, reply, message):
    write(tmp_path, chat_template=template, **NAMED)
    with pytest.raises(AbeleError, match=f"here: .*{message}"):
        learned(tmp_path, [*chat("Q1"), {"role": "assistant", "content": "A1"} | reply])


def test_a_system_text_that_the_template_would_lose_is_refused(tmp_path):
    write(tmp_path, chat_template=chatml().replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(AbeleError, match='here: The record has "system", which'):
        learned(tmp_path, {"system": "SYS", "messages": chat("Q1", "A1")})
