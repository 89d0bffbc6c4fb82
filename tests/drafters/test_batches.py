"""A batch's drafts come from one pass of the drafter, and are those that each sequence would get alone."""

import pytest

from mlx_spec import load
from mlx_spec.drafters import draft_vocabulary
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import DraftInput, DraftRequest
from mlx_spec.engine.state import SequenceState
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.cpu.linear import PackedLinear
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from tests.support.models import FIXTURES, HYBRID

pytestmark = pytest.mark.cpu_kernels  # Only there is a row's result independent of the other rows.

TEXTS = [list(range(70, 79)), [5, 6, 7] * 5, list(range(200, 170, -1)), [9, 8]]
REQUESTS = [
    DraftRequest(size=8, max_depth=7),
    DraftRequest(size=16, max_depth=2, position=14, sampling=SamplingParams(temperature=0.8, seed=3)),
    DraftRequest(size=32, max_depth=31, draft_budget=1),
    DraftRequest(size=5, max_depth=4, chain=True),
]
KINDS = {
    "Weaver with learned positions": {"drafter": "dflash", "weaver": "weaver_v1"},
    "rotations and convolutions": {"drafter": "uzu_bundle_conv"},
    "no Weaver": {"drafter": "speculators_dflash"},
    "Markov head": {"drafter": "dspark"},
    "selector": {"drafter": "dflash2"},
    "MTP": {"drafter": "qwen3_5_mtp_split"},
}


def draft_inputs(model):
    inputs = []
    for text, request in zip(TEXTS, REQUESTS, strict=True):
        state = SequenceState(model.target, model.default_drafter)
        prefill(model.target, state, text[:-1], step_size=16)
        inputs.append(DraftInput(state.draft_state, text, request))
    return inputs


@pytest.mark.parametrize(("kind", "as_on_a_gpu"), [*((kind, False) for kind in KINDS), ("selector", True)])
def test_a_batch_gets_the_drafts_of_its_sequences_from_no_more_matmuls_than_one_needs(kind, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:  # The drafter takes wide steps, and has a draft vocabulary that suits all texts.
        monkeypatch.setattr(Backend, "prefers_wide_steps", True)
        monkeypatch.setattr(draft_vocabulary, "FIRST_TOKENS", 199)
    model, _ = load(HYBRID, **{role: FIXTURES / name for role, name in KINDS[kind].items()})
    drafter = model.default_drafter
    matmuls = []
    multiply = PackedLinear.__call__
    monkeypatch.setattr(
        PackedLinear, "__call__", lambda *args, **kwargs: matmuls.append(1) or multiply(*args, **kwargs)
    )

    def draft(inputs):
        matmuls.clear()
        return [pending.wait() for pending in drafter.submit(inputs)], len(matmuls)

    with engine_stream():
        alone = [draft([part]) for part in draft_inputs(model)]
        trees, count = draft(draft_inputs(model))
    assert trees == [tree for (tree,), _ in alone]
    assert [len(tree) for tree in trees[:2]] == [8, 16]
    assert 0 < count == max(count for _, count in alone)
