"""The training loss, which rewards a pair for having long paths accepted, and the measure used for validation."""

import mlx.core as mx

from mlx_spec.training.batches import TrainingBatch
from mlx_spec.training.network import Network
from mlx_spec.training.parameters import WEAVER_PREFIX

# Every draft token is counted as at least this likely to be accepted, so that the positions after a wrong one learn.
MIN_ACCEPTANCE = 0.35
# DFlash's own logits only choose the candidates, so its loss counts for less than the Weaver's.
DFLASH_LOSS_WEIGHT = 0.4


def pair_logits(network: Network, batch: TrainingBatch) -> tuple[mx.array, mx.array]:
    """Return DFlash's logits and the Weaver's, each `[all anchors * depth, sampled vocabulary]`."""
    hidden = network.draft_hidden(batch.inputs)
    dflash_logits = network.pair.dflash.finish_logits(hidden.flatten(0, 1) @ batch.head.T) + batch.logit_bias
    # It is cheaper to project the head down to the Weaver's rank than to project each query up to the hidden size.
    projected_head = batch.head @ network.pair.parameters[WEAVER_PREFIX + "lm_head_query_in.weight"]
    corrections = network.weaver_hidden(batch.inputs, hidden).flatten(0, 1) @ projected_head.T
    return dflash_logits, dflash_logits + corrections


def pair_loss(network: Network, batch: TrainingBatch) -> tuple[mx.array, mx.array]:
    """Return the loss to minimize, a weighted sum of DFlash's and the Weaver's, and then the Weaver's alone."""
    dflash_logits, weaver_logits = pair_logits(network, batch)
    dflash_losses = network.ops.cross_entropy(dflash_logits, batch.labels, batch.label_weights)
    weaver_losses = network.ops.cross_entropy(weaver_logits, batch.labels, batch.label_weights)

    # The cross-entropy is the log-sum-exp less the weighted logits of the labels, so no second softmax is needed.
    label_logits = mx.take_along_axis(weaver_logits, batch.labels, axis=-1)
    log_sum_exp = weaver_losses + (batch.label_weights * label_logits).sum(axis=-1)
    correct_probabilities = mx.stop_gradient(mx.exp(label_logits[:, 0] - log_sum_exp))

    weights = _position_weights(correct_probabilities, batch.in_reply)
    return (weights * (DFLASH_LOSS_WEIGHT * dflash_losses + weaver_losses)).sum(), (weights * weaver_losses).sum()


def _position_weights(correct_probabilities: mx.array, in_reply: mx.array) -> mx.array:
    """Weight each position of a block by the tokens that are expected to be accepted at it and after it.

    Args:
        correct_probabilities: `[all anchors * depth]`, the probability that the Weaver gives to the target's token.
        in_reply: `[all anchors, depth]`, as in `TrainingBatch`.

    Returns:
        `[all anchors * depth]` weights that sum to 1.
    """
    acceptance = MIN_ACCEPTANCE + (1 - MIN_ACCEPTANCE) * correct_probabilities.reshape(in_reply.shape)
    path_acceptance = mx.cumprod(acceptance, axis=1) * in_reply
    weights = mx.cumsum(path_acceptance, axis=1, reverse=True).flatten()
    return weights / weights.sum()


def chain_tokens_per_pass(network: Network, batch: TrainingBatch) -> mx.array:
    """Return the mean tokens per pass if each draft is the chain of the Weaver's likeliest tokens.

    This is an estimate, because the tokens are chosen from the batch's sampled vocabulary.
    """
    _, weaver_logits = pair_logits(network, batch)
    likeliest = mx.argmax(weaver_logits - batch.logit_bias, axis=-1)
    is_correct = (likeliest == batch.labels[:, 0]).reshape(batch.in_reply.shape) & batch.in_reply
    accepted = mx.cumprod(is_correct.astype(mx.int32), axis=1).sum(axis=1)
    return 1 + accepted.mean()  # Each pass also gives one token of the target's own.
