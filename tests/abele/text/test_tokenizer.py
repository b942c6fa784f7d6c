import pytest

from abele import AbeleError
from abele.text.tokenizer import Tokenizer
from tests.abele.small_models import CHAT_TEMPLATE, edit_json, make_tokenizer

MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "{{ 1 + 1 }} <b>é"}]


@pytest.fixture
def folder(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "in_settings", [None, CHAT_TEMPLATE, [{"name": "tools"}, {"name": "default", "template": CHAT_TEMPLATE}]]
)
def test_the_chat_prompt_matches_transformers(folder, in_settings):
    if in_settings:
        (folder / "chat_template.jinja").unlink()
        edit_json(folder / "tokenizer_config.json", chat_template=in_settings)
    expected = make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert Tokenizer.from_folder(folder).encode_chat(MESSAGES) == expected


def test_without_a_template_the_text_is_continued(folder):
    (folder / "chat_template.jinja").unlink()
    assert Tokenizer.from_folder(folder).encode_chat(
        [{"role": "user", "content": "Once"}]
    ) == make_tokenizer().encode("Once")


def test_a_template_cannot_reach_python(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__base__.__subclasses__() }}")
    with pytest.raises(AbeleError, match="chat template .* unsafe"):
        Tokenizer.from_folder(folder).encode_chat(MESSAGES)


def test_a_character_is_streamed_once_all_its_tokens_have_come(folder):
    tokenizer = Tokenizer.from_folder(folder)
    assert list(map(tokenizer.stream().push, tokenizer.encode("a€b"))) == ["a", "", "", "€", "b"]
