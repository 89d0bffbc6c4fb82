"""Prompt files are read in each of their formats, and an error names the place of a mistake."""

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
    separator=st.sampled_from(["\n", "\r\n", "\n\n", None]),
)
def test_json_prompts_are_read_in_any_encoding_and_layout(tmp_path, texts, encoding, separator):
    entries = []
    for index, text in enumerate(texts):
        if index % 2 == 0:
            entries.append({"messages": [{"role": "user", "content": text}]})
        else:
            entries.append({"prompt": text})
    if separator is None:
        content = json.dumps(entries, indent=1)
    else:
        content = separator.join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    (tmp_path / "a.jsonl").write_bytes(content.encode(encoding))
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "a.jsonl")] == texts


def test_each_line_of_plain_text_is_a_prompt_whose_category_is_the_file_name(tmp_path):
    (tmp_path / "mine.txt").write_text("[draft] One\n\n{x} two\n")
    prompts = read_prompts(tmp_path / "mine.txt")
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["[draft] One", "{x} two"]
    assert [prompt.category for prompt in prompts] == ["mine", "mine"]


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
def test_the_error_for_a_bad_file_says_what_is_wrong_and_where(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(MlxSpecError, match=message):
        read_prompts(tmp_path / "a.jsonl")


def test_the_error_for_a_bad_json_array_gives_the_line_number(tmp_path):
    (tmp_path / "a.json").write_text('[\n{"prompt": "a"},\n{"prompt": b}\n]')
    with pytest.raises(MlxSpecError, match="line 3: not valid JSON"):
        read_prompts(tmp_path / "a.json")
