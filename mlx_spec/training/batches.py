"""From the saved replies to the inputs and labels of a training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.drafters.dflash import DFlash, DFlashConfig
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.files import check_safetensors
from mlx_spec.training.dataset import StoredReply
from mlx_spec.training.network import Inputs

ROWS = 320  # of all the blocks in one sequence
SAMPLED_VOCABULARY = 3072
LABEL_TEMPERATURE = 0.7
HARD_LABEL_SHARE = 0.3


class TrainingBatch(NamedTuple):
    inputs: Inputs
    head: mx.array  # [sampled vocabulary, H]
    logit_bias: mx.array  # [sampled vocabulary]: makes up for the tokens that were left out
    labels: mx.array  # [all anchors * (block - 1), soft labels]: rows of `head`, the target's own pick first
    shares: mx.array  # like `labels`; each row sums to 1
    present: mx.array  # [all anchors, block - 1]: false past the end of a reply


class Corpus:
    """Replies are read when a step needs them, so memory does not grow with their number."""

    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths, self.lengths = [], []
        self.counts = np.zeros(vocab_size)  # how often each token is among the target's likeliest, by its chance
        self.rivals = np.zeros(vocab_size)  # the same, whatever its chance
        for path in paths:
            check_safetensors(path)
            reply = StoredReply.read(path)
            if len(reply.label_ids) > 1:  # an anchor, and a token to predict
                self.paths.append(path)
                self.lengths.append(len(reply.label_ids))
                np.add.at(self.counts, reply.label_ids, np.exp(reply.label_logprobs))
                np.add.at(self.rivals, reply.label_ids, 1)


def feature_scales(paths: Sequence[Path], channels: int) -> mx.array:
    """1 / RMS of each tapped channel, without position 0, whose activations dwarf the rest."""
    squares, rows = mx.zeros(channels), 0
    for path in paths:
        states = StoredReply.read(path).states[1:, :channels]
        squares, rows = squares + states.astype(mx.float32).square().sum(axis=0), rows + states.shape[0]
        mx.eval(squares)
    return mx.where(squares > 0, mx.rsqrt(squares / max(rows, 1)), 1.0)


@dataclass(frozen=True)
class Batcher:
    target: TreeTarget
    config: DFlashConfig
    scales: mx.array  # of the features
    frozen: DFlash | None = None  # a DFlash that stays as it is

    def batch(self, corpus: Corpus, replies: Sequence[int], rng: np.random.Generator) -> TrainingBatch:
        hidden, depths = self.config.hidden_size, np.arange(self.config.block_size - 1)
        anchors, features, finals, paths, labels, logprobs, present = [], [], [], [], [], [], []
        for reply in (StoredReply.read(corpus.paths[number]) for number in replies):
            first, length = reply.first, len(reply.label_ids)
            chosen = np.resize(rng.permutation(length - 1), ROWS // self.config.block_size)  # within the reply
            # Often without the start, which a drafter would come to lean on and which leaves its window.
            skipped = int(rng.integers(first // 3 + 1)) * int(rng.integers(2))
            anchors.append(first + chosen - skipped)
            features.append(reply.states[skipped : first + int(chosen.max()), :-hidden])
            finals.append(reply.states[mx.array(first + chosen - 1), -hidden:])
            ahead = np.minimum(chosen[:, None] + depths + 1, length - 1)
            paths.append(reply.tokens[first + ahead - 1])
            labels.append(reply.label_ids[ahead].reshape(ahead.size, -1))
            logprobs.append(reply.label_logprobs[ahead].reshape(ahead.size, -1))
            present.append(chosen[:, None] + depths + 1 < length)

        def embed(tokens: np.ndarray) -> mx.array:
            return self.target.embedding.rows(mx.array(tokens.flatten())).astype(mx.float32).reshape(*tokens.shape, -1)

        inputs = Inputs(
            lengths=[part.shape[0] for part in features],
            anchors=np.stack(anchors),
            features=mx.concatenate(features).astype(mx.float32) * self.scales,
            finals=mx.concatenate(finals).astype(mx.float32),
            paths=embed(np.concatenate(paths)),
            mask=embed(np.array(self.config.mask_token)),
        )
        if self.frozen is not None:
            blocks = map(_run_blocks, [self.frozen] * len(replies), features, anchors, paths)
            inputs = inputs._replace(hidden=mx.concatenate(list(blocks)))
        vocabulary, bias = _sample_vocabulary(corpus.rivals, np.unique(np.concatenate(labels)), rng)
        return TrainingBatch(
            inputs,
            head=self.target.head.rows(mx.array(vocabulary)).astype(mx.float32),
            logit_bias=mx.array(bias, mx.float32),
            labels=mx.array(np.searchsorted(vocabulary, np.concatenate(labels)), mx.int32),
            shares=mx.array(_label_shares(np.concatenate(logprobs)), mx.float32),
            present=mx.array(np.concatenate(present).tolist()),
        )


def _run_blocks(dflash: DFlash, features: mx.array, anchors: np.ndarray, paths: np.ndarray) -> mx.array:
    """Through the drafter that a user will run, so that the Weaver learns from what it will be given."""
    stores, hidden = dflash.make_caches(), {}
    for anchor, token in sorted(set(zip(anchors.tolist(), paths[:, 0].tolist(), strict=True))):
        dflash.extend(stores, features[stores[0].length : anchor].astype(dflash.dtype))
        hidden[anchor] = dflash.block(stores, token, dflash.config.block_size)[1:].astype(mx.float32)
        mx.eval(hidden[anchor])
    return mx.stack([hidden[anchor] for anchor in anchors.tolist()])


def _label_shares(logprobs: np.ndarray) -> np.ndarray:
    shares = np.exp((logprobs - logprobs[:, :1]) / LABEL_TEMPERATURE)
    shares *= (1 - HARD_LABEL_SHARE) / shares.sum(axis=-1, keepdims=True)
    shares[:, 0] += HARD_LABEL_SHARE
    return shares


def _sample_vocabulary(
    rivals: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The labels and a sample of other tokens, each of which stands for 1 / (its chance) like it."""
    chances = np.sqrt(rivals + 0.1)
    chances[labels] = 0
    spare = max(SAMPLED_VOCABULARY - len(labels), SAMPLED_VOCABULARY // 4)
    chances = np.minimum(chances * spare / max(chances.sum(), 1e-9), 1)
    chances[labels] = 1
    vocabulary = np.flatnonzero(rng.random(len(chances)) < chances)
    return vocabulary, -np.log(chances[vocabulary])
