"""From a drafter's scores to a draft tree. Every trained drafter's `propose` is a call of `propose_tree`."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_spec.drafters.builder import Candidate, PerNodeScorer, Scorer, grow
from mlx_spec.drafters.pruning import merge, prune
from mlx_spec.drafters.rejection import sample_chain
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.tree import LOOKUP, Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.sampling import SamplingParams, log_softmax

MakeScorer = Callable[[Sequence[int], DraftRequest], Scorer | None]


def propose_tree(backend: Backend, tokens: Sequence[int], request: DraftRequest, make_scorer: MakeScorer) -> Tree:
    """Grow a drafter's candidates, add those of prompt lookup and the grammar, and keep the likeliest.

    Args:
        backend: The drafter's backend.
        tokens: The prompt and the reply so far. The last token is the root.
        request: The tree that the engine asks for.
        make_scorer: Runs the drafter, and returns the scorer for this round, or None if it has nothing to go on. It
            gets `tokens`, and `request` cut down to the draft budget. It is not called if that budget is one node.
            A `PerDepthScorer` must already include the sampling noise (see `add_sampling_noise`). For a
            `PerNodeScorer` the noise is added here.

    Returns:
        The draft tree.
    """
    size = _draft_size(request)
    root = Candidate(tokens[-1])
    if size > 1:
        within_budget = request._replace(size=size, max_depth=min(request.max_depth, size - 1))
        root = _grow_candidates(backend, tokens, within_budget, make_scorer)
    return select_tree(root, request)


def select_tree(root: Candidate, request: DraftRequest) -> Tree:
    """Add prompt lookup's chain to the candidates under `root`, and return the tree of the likeliest."""
    size = _draft_size(request)
    is_sampled = request.rng is not None and len(root.children) > 0
    if not is_sampled:  # A sampled chain has to stay as it was drawn.
        merge(root, request.lookup_chain, LOOKUP)
        size = min(request.size, size + len(request.lookup_chain))
    return prune(root, request, size)


def add_sampling_noise(
    backend: Backend, ids: mx.array, logprobs: mx.array, keys: mx.array, temperature: float
) -> mx.array:
    """Return `logprobs [rows, pool]` perturbed by the Gumbel noise that the target will sample with.

    The noise depends only on the seed, the position and the token. So the drafter can know it in advance, and it tells
    which of several likely tokens the target will sample. `keys [rows, 2]` identify the positions.
    """
    return log_softmax(logprobs + temperature * backend.gumbel(ids, keys))


def _draft_size(request: DraftRequest) -> int:
    return request.size if request.draft_budget is None else request.draft_budget


def _grow_candidates(
    backend: Backend, tokens: Sequence[int], request: DraftRequest, make_scorer: MakeScorer
) -> Candidate:
    temperature = request.sampling.temperature
    if request.rng is not None:  # Rejection sampling draws its own noise, so the drafter must add none.
        request = request._replace(sampling=SamplingParams())
    scorer = make_scorer(tokens, request)
    if scorer is None:
        return Candidate(tokens[-1])
    if request.rng is not None:
        return sample_chain(backend, tokens[-1], scorer, temperature, request.rng)
    if isinstance(scorer, PerNodeScorer) and temperature > 0:
        scorer = _with_noise(backend, scorer, request)
    return grow(backend, tokens[-1], scorer, request.size, exhaustive=request.as_published, chain=request.chain)


def _with_noise(backend: Backend, scorer: PerNodeScorer, request: DraftRequest) -> PerNodeScorer:
    keys = request.noise_keys(scorer.max_depth)

    def score(step: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
        ids, logprobs = scorer.score(step, parents)
        return ids, add_sampling_noise(backend, ids, logprobs, keys[step.depths], request.sampling.temperature)

    return scorer._replace(score=score)
