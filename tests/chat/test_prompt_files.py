import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_spec import MlxSpecError
from mlx_spec.chat.prompt_files import read_prompts


@settings(max_examples=60)
@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", None]),
)
def test_however_it_was_saved(tmp_path, texts, encoding, newline):
    entries = [{"prompt": t} if i % 2 else {"messages": [{"role": "user", "content": t}]} for i, t in enumerate(texts)]
    lines = [json.dumps(entry, ensure_ascii=False) for entry in entries]
    (tmp_path / "a.jsonl").write_bytes(
        (newline.join(lines) if newline else json.dumps(entries, indent=1)).encode(encoding)
    )
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "a.jsonl")] == texts


def test_plain_text_and_categories(tmp_path):
    (tmp_path / "mine.txt").write_text("[draft] One\n\n{x} two\n")
    assert [(p.messages[0]["content"], p.category) for p in read_prompts(tmp_path / "mine.txt")] == [
        ("[draft] One", "mine"),
        ("{x} two", "mine"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2: expected"),
        (b'[{"prompt": "a"}, {"prompt": 3}]', "entry 2: expected"),
        (b"\n \n", "no prompts"),
        (b"caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(MlxSpecError, match=message):
        read_prompts(tmp_path / "a.jsonl")


def test_a_bad_line_of_an_array_is_named_by_its_number(tmp_path):
    (tmp_path / "a.json").write_text('[\n{"prompt": "a"},\n{"prompt": b}\n]')
    with pytest.raises(MlxSpecError, match="line 3: not valid JSON"):
        read_prompts(tmp_path / "a.json")
