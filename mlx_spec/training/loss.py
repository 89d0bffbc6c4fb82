"""What a pair is trained to do: to have long paths accepted."""

import mlx.core as mx

from mlx_spec.training.batches import TrainingBatch
from mlx_spec.training.initialize import WEAVER
from mlx_spec.training.network import Network

LEAST_CHANCE = 0.5  # credited to each proposal, so that those after a wrong one still learn


def pair_logits(network: Network, batch: TrainingBatch, nearness: float = 0.0) -> tuple[mx.array, mx.array]:
    """DFlash's logits and the Weaver's, each `[all anchors * (block - 1), sampled vocabulary]`."""
    hidden = network.draft_hidden(batch.inputs, nearness)
    drafted = network.pair.dflash.finish_logits(hidden.flatten(0, 1) @ batch.head.T) + batch.logit_bias
    narrow_head = batch.head @ network.pair.parameters[WEAVER + "lm_head_query_in.weight"]
    corrections = network.weaver_states(batch.inputs, hidden).flatten(0, 1) @ narrow_head.T
    return drafted, mx.stop_gradient(drafted) + corrections


def pair_loss(network: Network, batch: TrainingBatch, nearness: float) -> tuple[mx.array, mx.array]:
    """The loss to descend, and the Weaver's part of it."""
    logits = pair_logits(network, batch, nearness)
    drafted, woven = (network.ops.cross_entropy(x, batch.labels, batch.shares) for x in logits)
    labelled = mx.take_along_axis(logits[1], batch.labels, axis=-1)
    normaliser = woven + (batch.shares * labelled).sum(axis=-1)
    weights = _weights(mx.stop_gradient(mx.exp(labelled[:, 0] - normaliser)), batch.present)
    return (weights * (drafted + woven)).sum(), (weights * woven).sum()


def _weights(chances: mx.array, present: mx.array) -> mx.array:
    """A proposal counts for the tokens that are expected to be accepted from it on."""
    reach = mx.cumprod(LEAST_CHANCE + (1 - LEAST_CHANCE) * chances.reshape(present.shape), axis=1) * present
    weights = mx.cumsum(reach, axis=1, reverse=True).flatten()
    return weights / weights.sum()


def chain_length(network: Network, batch: TrainingBatch, nearness: float) -> mx.array:
    """The tokens per pass of the Weaver's best chain, within the sampled vocabulary."""
    picks = mx.argmax(pair_logits(network, batch, nearness)[1] - batch.logit_bias, axis=-1)
    right = (picks == batch.labels[:, 0]).reshape(batch.present.shape) & batch.present
    return 1 + mx.cumprod(right.astype(mx.int32), axis=1).sum(axis=1).mean()
