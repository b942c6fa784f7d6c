import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
import transformers

from abele import AbeleError
from abele.text import template as templates
from abele.text.tokenizer import Tokenizer
from tests.abele.small_models import CHAT_TEMPLATE
from tests.abele.text.templates import WITH_TOOLS, chatml
from tests.abele.text.vocabularies import NAMED, write

MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "{{ 1 + 1 }} <b>é"}]
TOOLS = [{"type": "function", "function": {"name": "é<", "description": "'a'"}}]


def assert_like_transformers(folder, messages=MESSAGES, tools=None):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert Tokenizer.from_folder(folder).encode_chat(messages, tools=tools) == expected


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        [{"name": "rag", "template": "b"}, {"name": "default", "template": CHAT_TEMPLATE}],
        chatml("{%- generation %} {% set x = 1 %}{{ m.content }}\n  {% endgeneration -%}\n{{ x }}"),
        "{{ tools is not none }} {{ documents is none }} {{ tools is defined }} {{ other is defined }}",
        "{{ messages | tojson }}{{ 'é' | tojson(true, 2) }}{{ {'b': 1, 'a': 2} | tojson(sort_keys=1) }}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a=m %}{% break %}{% endfor %}{{n.a}}\n",
    ],
    ids=range(6),
)
def test_the_chat_prompt_matches_transformers(tmp_path, template):
    assert_like_transformers(write(tmp_path, chat_template=template, **NAMED))


def test_files_come_before_the_settings_and_tools_have_a_template_of_their_own(tmp_path):
    write(tmp_path, chat_template="unused")
    (tmp_path / "chat_template.jinja").write_text(
        "{{ messages[1].thinking }}{{ messages[1].name is defined }}"
    )
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    assert_like_transformers(tmp_path, [MESSAGES[0], MESSAGES[1] | {"reasoning": "x", "name": None}])
    assert_like_transformers(tmp_path, tools=TOOLS)


def test_the_date_is_that_of_each_prompt(tmp_path, monkeypatch):
    tokenizer = Tokenizer.from_folder(write(tmp_path, chat_template="{{ strftime_now('%d') }}"))
    days = iter([datetime(2020, 1, 1), datetime(2020, 1, 2)])
    monkeypatch.setattr(templates, "datetime", type("Clock", (), {"now": days.__next__}))
    assert [tokenizer.decode(tokenizer.encode_chat(MESSAGES)) for _ in range(2)] == ["01", "02"]


def test_without_a_template_the_text_is_continued(tmp_path):
    expected = transformers.AutoTokenizer.from_pretrained(write(tmp_path)).encode("Once")
    assert Tokenizer.from_folder(tmp_path).encode_chat([{"role": "user", "content": "Once"}]) == expected


def test_a_template_cannot_reach_python(tmp_path):
    write(tmp_path, chat_template="{{ messages.__class__.__base__.__subclasses__() }}")
    with pytest.raises(AbeleError, match="chat template .* unsafe"):
        Tokenizer.from_folder(tmp_path).encode_chat(MESSAGES)


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([], None, "at least one message"),
        (MESSAGES[0], None, "must be a list"),
        (["Hi"], None, 'Message 1 needs a "role"'),
        ([{"role": "user", "text": "Hi"}], None, 'Message 1 needs a "content"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "part of type 'image_url'"),
        ([{"role": "user", "tool_calls": [{"name": "f", "arguments": "{"}]}], None, "not valid JSON"),
        (MESSAGES, [{}], "Tool 1"),
        (MESSAGES, TOOLS, "no chat template that takes tools"),
    ],
)
def test_a_chat_that_cannot_be_rendered_whole_is_refused(tmp_path, messages, tools, message):
    with pytest.raises(AbeleError, match=message):
        Tokenizer.from_folder(write(tmp_path, chat_template=chatml())).encode_chat(messages, tools=tools)


def test_a_tokenizer_outlives_its_folder_and_serves_several_threads(tmp_path):
    write(tmp_path, chat_template=chatml())
    chats = [[{"role": "user", "content": f"{n} {'</s>' * (n % 2)}"}] for n in range(40)]
    expected = list(map(Tokenizer.from_folder(tmp_path).encode_chat, chats))
    tokenizer = Tokenizer.from_folder(tmp_path)
    shutil.rmtree(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokenizer.encode_chat, chats)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "base</s>"),
        ({"chat_template.jinja": "own{{ eos_token }}"}, "own</s>"),
        ({"tokenizer_config.json": '{"chat_template": "own{{ eos_token }}", "eos_token": "<s>"}'}, "own<s>"),
        ({"tokenizer_config.json": '{"eos_token": "<s>"}'}, "base<s>"),
    ],
)
def test_an_adapters_files_come_before_the_models(tmp_path, files, expected):
    (write(tmp_path, **NAMED) / "chat_template.jinja").write_text("base{{ eos_token }}")
    (adapter := tmp_path / "adapter").mkdir()
    for name, text in files.items():
        (adapter / name).write_text(text)
    tokenizer = Tokenizer.from_folder(tmp_path).overridden_by(adapter)
    assert tokenizer.encode_chat(MESSAGES) == tokenizer.encode(expected)
