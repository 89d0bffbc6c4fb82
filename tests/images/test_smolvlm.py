"""The real SmolVLM-500M, against Transformers' answers."""

import pytest

from mlx_spec import load, stream_generate
from mlx_spec.cli.main import run
from tests.support.images import cases
from tests.support.models import assert_close

pytestmark = pytest.mark.slow  # It downloads 1 GB.

REPO = "HuggingFaceTB/SmolVLM-500M-Instruct"
CASES = cases("smolvlm", REPO)


@pytest.mark.parametrize(
    ("repo", "name"), [*((REPO, name) for name in CASES), (REPO.replace("500", "256"), "word.tiles")]
)
def test_the_original_gives_transformers_tokens(repo, name):
    case = cases("smolvlm", repo)[name]
    limit = 2048 if case["do_image_splitting"] else 64
    responses = list(stream_generate(*load(repo, drafter=None, precise=True), case["messages"], max_image_tokens=limit))
    assert responses[0].prompt_tokens == len(case["prompt_ids"])
    assert [response.token for response in responses] == case["greedy_ids"]
    first, second = (responses[0].logprobs[token].item() for token in case["first_top_ids"][:2])
    assert_close(first - second, case["margins"][0], atol=0.01)


@pytest.mark.parametrize("name", CASES)
def test_the_command_answers_rightly_at_4_bits(name, capsys):
    image, text = CASES[name]["messages"][0]["content"]
    assert run(["generate", "--model", "smolvlm-500m", "-f", str(image["path"]), "-p", text["text"]]) == 0
    printed, errors = capsys.readouterr()
    assert CASES[name]["keyword"] in printed.lower()
    assert "DFlash + Weaver" in " ".join(errors.split())
