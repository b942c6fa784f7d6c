"""Data as people hold it gives the same chats as the plain form."""

import json

import pytest

from abele import AbeleError
from abele.finetuning.data_files import read_data
from tests.abele.adapters import chat, json_lines

PAIRS = [('Say "a, b"\n\nc; d', "Héllo\u2028there"), ("2 + 2", "4")]
CHATS = [chat(*pair) for pair in PAIRS]
PLAIN = json_lines(CHATS)
SYSTEM = {"role": "system", "content": "SYS"}
TABLE = 'prompt,completion\n"Say ""a, b""\n\nc; d",Héllo\u2028there\n2 + 2,4\n'


def lines(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]


def alpaca(prompt, reply):
    instruction, _, detail = prompt.partition("\n\n")
    return {"instruction": instruction, "input": detail, "output": reply, "text": f"### {prompt} ### {reply}"}


def share_gpt(prompt, reply):
    return {"id": 1, "conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": reply}]}


def separated(separator):
    return (
        TABLE.replace('",H', f'"{separator}H')
        .replace("t,c", f"t{separator}c")
        .replace("2,4", f"2{separator}4")
    )


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.jsonl"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_data(tmp_path / name)

    return read


FORMS = {
    "untidy.JSONL": "\ufeff\r\n" + PLAIN.replace("\n", " \r\n\r\n").replace('"user"', '"User"'),
    "unnamed": PLAIN,
    "bare.txt": lines(chat),
    "array.json": json.dumps([{"messages": messages} for messages in CHATS]),
    "indented.json": json.dumps([{"messages": messages} for messages in CHATS], indent=2),
    "lists.txt": json.dumps(CHATS, indent=2),
    "objects.json": "".join(json.dumps({"Messages": messages}, indent=1) for messages in CHATS),
    "wrapped.json": json.dumps({"data": [share_gpt(*pair) for pair in PAIRS]}),
    "sharegpt.jsonl": lines(share_gpt),
    "alpaca.jsonl": lines(alpaca),
    "pairs.jsonl": lines(lambda a, b: {"prompt": a, "completion": b, "system": None}),
    "listed pairs.jsonl": lines(lambda a, b: {"prompt": chat(a), "completion": chat(a, b)[1:]}),
    "parts.jsonl": lines(lambda a, b: chat(parts(a), parts(b))),
    "nulls.jsonl": lines(lambda a, b: [m | {"name": None, "tool_calls": []} for m in chat(a, b)]),
    "table.csv": TABLE,
    "table.txt": TABLE,
    "table.tsv": separated("\t"),
    "spaced.csv": separated(", "),
    "excel.CSV": "\ufeffMy data;\r\n;\r\n" + separated(";").title()[:18] + separated(";")[18:] + ";\r\n",
    "numbered.csv": "," + TABLE.replace('\n"Say', '\n0,"Say').replace("\n2 +", "\n1,2 +"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_plain_chats(read, name):
    chats = read(FORMS[name], name).content
    assert [(each.messages, each.learned) for each in chats] == [(messages, [1]) for messages in CHATS]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "SYS", "messages": chat("Q1", "A1", "Q2", "A2")},
        {"system": "SYS", "history": [["Q1", "A1"]], "instruction": "Q2", "output": "A2"},
        {"messages": [SYSTEM | {"role": "developer"}, *chat("Q1", "A1", "Q2", "A2")]},
    ],
)
def test_the_system_text_and_the_history_come_first(read, record):
    (found,) = read(json.dumps(record)).content
    assert (found.messages, found.learned) == ([SYSTEM, *chat("Q1", "A1", "Q2", "A2")], [2, 4])


def test_text_records_are_a_text(read):
    assert read('{"text": "a"}\n{"text": "b"}').content == read("text\na\nb\n", "a.csv").content == "a\n\nb"


@pytest.mark.parametrize("text", ["Text\na, b\n", "# Help\nquestion,answer\n", "|Question|Answer|\n"])
def test_prose_is_not_taken_for_a_table(read, text):
    assert read(text, "a.md").content == text


def test_the_description_says_how_the_file_was_read(read):
    assert read("Title\nid;prompt;completion\n1;a;b\n2;c;\n", "a.csv").description == (
        "1 chat from a CSV table with semicolons and its header on line 2, read from "
        "prompt/completion pairs; not used: id; 1 left out, whose replies are all empty or of weight 0, "
        "the first at line 4"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', " is not valid JSON"),
        ("[" * 100_000, " is not valid JSON"),
        ('{"prompt": "a", "prompt": "b"}', ' is not valid JSON: .*"prompt" twice'),
        ('{"text": "Hi"}', " is not like the records before it"),
        ('{"prompt": "a", "chosen": "b"}', ' has "prompt", "chosen". A record has'),
        ('{"prompt": "a", "completion": "b", "label": false}', ' has "label"'),
        ('{"prompt": "a\\u0000", "completion": "b"}', " has a NUL"),
        ('{"messages": ["Hi"]}', ', message 1 needs a "role"'),
        ('[{"role": "user"}]', ', message 1 needs a "content"'),
        ('[{"role": "robot", "content": "Hi"}]', ", message 1 has the role 'robot'"),
        ('[{"role": "assistant", "content": "Hi", "weight": 0.5}]', ', message 1 has the "weight" 0.5'),
        ('[{"role": "user", "content": "Hi"}]', " has no reply"),
        (json.dumps({"system": "a", "messages": [SYSTEM, *CHATS[0]]}), ' has both "system" and'),
    ],
    ids=range(13),
)
def test_a_bad_line_is_reported_by_its_number(read, line, message):
    with pytest.raises(AbeleError, match=f"data.jsonl, line 4{message}"):
        read(f"{PLAIN}\r\n{line}\n{PLAIN}")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("Some text".encode("utf-16-le"), "a.txt", "line 1 has a NUL character, as UTF-16"),
        ("a,b\n1,2\n", "a.csv", "starts with 'a,b', and a table needs a header"),
        (TABLE + "a, b,c\n", "a.csv", "line 6 has 3 cells"),
        (TABLE + "a\n", "a.csv", "line 6 has 1 cells"),
        (TABLE + '"a,b\n', "a.csv", "line 6 has a quotation mark out of place"),
        ("prompt,completion,score\na,b,1\n", "a.csv", 'line 2 has "score"'),
        ('[{"prompt": "a", "completion": "b"}, 3]', "a.json", "a.json, record 2 is not an object"),
        ("[]", "a.json", "has no records"),
    ],
    ids=range(8),
)
def test_any_other_file_gets_a_message_that_names_the_cause(read, text, name, message):
    with pytest.raises(AbeleError, match=message):
        read(text, name)
