"""A type checker, and so an editor, sees the public API's keywords and results."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mlx_spec

PROGRAM = """\
from typing import assert_type

import mlx_spec
from mlx_spec import Chat, GenerationOptions, GenerationResponse, GenerationStats, Model, ToolCall, Tree

model, tokenizer = mlx_spec.load()
assert_type(model, Model)
assert_type(mlx_spec.load(return_config=True)[0], Model)
assert_type(mlx_spec.__version__, str)
options: GenerationOptions = {"temperature": 0.7, "tree_size": "auto", "stop": ["."], "kv_bits": 4}
assert_type(mlx_spec.generate(model, tokenizer, "a", max_tokens=9, **options), str)
for response in mlx_spec.stream_generate(model, tokenizer, [1, 2], seed=1, presence_penalty=0.5):
    assert_type(response.stats, GenerationStats)
    assert_type(response.tool_calls, list[ToolCall])
assert_type(Chat(model, tokenizer).send("a", enable_thinking=False, top_k=5), GenerationResponse)
assert_type(mlx_spec.batch_generate(model, tokenizer, [[{"role": "user", "content": "a"}]]).finish_reasons, list[str])
assert_type(Chat(model, tokenizer, tools=[len], temperature=0.7).run("a", json_schema=list[int]), GenerationResponse)
assert_type(mlx_spec.draft(model, [1, 2]), Tree)

model, tokenizer, config = mlx_spec.load()  # wrong
mlx_spec.generate(model, tokenizer, "a", temp=0.7)  # wrong
mlx_spec.generate(model, tokenizer, "a", top_k="5")  # wrong
Chat(model, tokenizer).send("a", tree_size="big")  # wrong
response.stats.pases  # wrong
mlx_spec.lod  # wrong
"""


def test_mypy_refuses_exactly_the_wrong_lines(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", program]
    report = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    refused = {int(number) for number in re.findall(r"program\.py:(\d+): error", report)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), start=1) if line.endswith("# wrong")}
    assert refused == wrong, report


def test_the_version_and_the_exports_can_be_listed():
    assert mlx_spec.__version__ == version("mlx-spec")
    assert {"__version__", *mlx_spec.__all__} <= set(dir(mlx_spec))
