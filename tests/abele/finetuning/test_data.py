"""From a file to windows."""

from datetime import datetime

import numpy as np
import pytest

from abele import AbeleError
from abele.architectures.registry import architecture_of
from abele.config import Config
from abele.finetuning import data
from abele.finetuning.data import Windows, cut
from abele.finetuning.data_files import read_data
from abele.text.tokenizer import Tokenizer
from tests.abele.adapters import TEXT, chat, json_lines
from tests.abele.small_models import CHAT_TEMPLATE, SIZE, make_tokenizer

CHATS = [chat("Hi", "Héllo\u2028there", "And?", "Bye"), chat("2 + 2", "4"), chat("Last", "Held")]
GOOD = json_lines(CHATS[:1])


@pytest.fixture
def windows_of(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)

    def windows_of(text, name="data.jsonl", context=None, model_context=200):
        size = SIZE | {"max_position_embeddings": model_context}
        architecture = architecture_of(Config(size | {"model_type": "llama"}, "config"))
        (tmp_path / name).write_bytes(text.encode())
        return cut(read_data(tmp_path / name), Tokenizer.from_folder(tmp_path), [257], architecture, context)

    return windows_of


def predicted(windows):
    return make_tokenizer().decode(windows.tokens[:, 1:][windows.counted[:, 1:]])


def test_a_text_is_cut_whole_and_its_end_is_held_out(windows_of):
    dataset = windows_of(TEXT, "data.txt", context=100)
    texts = make_tokenizer().batch_decode([*dataset.training.tokens, *dataset.held_out.tokens])
    assert texts == [
        *(TEXT[start : start + 100] for start in range(0, 500, 100)),
        TEXT[-200:-100],
        TEXT[-100:],
    ]


@pytest.mark.parametrize(("length", "context", "held_out"), [(32, 16, 1), (600, 60, 1), (90_000, 200, 32)])
def test_the_window_suits_the_text_and_the_model(windows_of, length, context, held_out):
    assert windows_of("x" * length, "data.txt").held_out.tokens.shape == (held_out, context)


@pytest.mark.parametrize("context", [None, 8])
def test_only_the_replies_of_a_chat_count(windows_of, context):
    dataset = windows_of(json_lines(CHATS), context=context)
    assert predicted(dataset.training) == " Héllo\u2028there</s> Bye</s> 4</s>"
    assert predicted(dataset.held_out) == " Held</s>"


def test_a_chat_has_the_tokens_of_its_template(windows_of):
    expected = make_tokenizer().apply_chat_template(CHATS[0])["input_ids"]
    assert windows_of(json_lines(CHATS)).training.tokens[0].tolist() == expected


def test_a_long_chat_is_kept_whole_unless_a_context_is_given(windows_of):
    long = json_lines([chat("x" * 600, "y"), *CHATS])
    assert windows_of(long, model_context=1000).context > 600
    with pytest.raises(AbeleError, match="line 1 has 624 tokens, and the model's context is 200"):
        windows_of(long)
    assert "1 cut into windows that do not see their start" in windows_of(long, context=100).description


def test_plain_data_has_the_digest_that_version_1_of_the_state_holds(windows_of):
    chats = json_lines([CHATS[0], chat("2 + 2", "4", "More"), CHATS[2]])
    datasets = windows_of(chats), windows_of(chats, context=8), windows_of("Some text. " * 9, "a.txt")
    expected = ["34ee6725696ba0e8", "82a7ad37f6419aac", "700d4a16d1113068"]
    assert [dataset.digest[:16] for dataset in datasets] == expected


def test_a_run_under_a_template_with_the_date_is_the_same_on_another_day(windows_of, tmp_path, monkeypatch):
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%B') }}" + CHAT_TEMPLATE)
    days = iter([datetime(2020, 5, 1), datetime(2020, 9, 1)])
    monkeypatch.setattr(data, "datetime", type("Clock", (), {"now": days.__next__}))
    first, second = windows_of(json_lines(CHATS)), windows_of(json_lines(CHATS))
    assert (first.digest, first.context) == (second.digest, second.context)
    assert make_tokenizer().decode(second.training.tokens[0]).startswith("September")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", "data.txt"), "too little text: 0 tokens"),
        ((TEXT[:150], "data.txt", 100), "too little text: 150 tokens"),
        ((GOOD + '{"prompt": "\\ud800", "completion": "b"}',), "line 2: The text is not valid UTF-8"),
        ((GOOD,), "too little data"),
        ((TEXT, "data.txt", 201), "from 2 to 200"),
    ],
)
def test_data_that_cannot_fill_the_windows_is_refused(windows_of, arguments, message):
    with pytest.raises(AbeleError, match=message):
        windows_of(*arguments)


def test_each_pass_takes_every_window_once_in_a_new_order():
    windows = Windows(np.arange(9)[:, None], np.ones((9, 1), bool))
    first, second = np.concatenate([windows.batch(step, 2, seed=0).tokens for step in range(9)]).reshape(2, 9)
    assert sorted(first) == sorted(second) == list(range(9))
    assert list(first) != list(second)
