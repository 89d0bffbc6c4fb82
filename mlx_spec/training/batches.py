"""From the saved replies to the inputs and labels of a training step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.files import check_safetensors
from mlx_spec.targets.decoder import Decoder
from mlx_spec.training.network import Inputs, Sizes

ANCHORS = 40  # in each sequence
SAMPLED_VOCABULARY = 3072
LABEL_TEMPERATURE = 0.7
HARD_LABEL_SHARE = 0.3
DEPTH_DECAY = 4.0  # a proposal's weight falls by e over this many positions
SCALE_SAMPLE = 64  # replies from which the features' scales are measured


class Batch(NamedTuple):
    inputs: Inputs
    head: mx.array  # [sampled vocabulary, H]
    logit_bias: mx.array  # [sampled vocabulary]: makes up for the tokens that were left out
    labels: mx.array  # [all anchors * (block - 1), soft labels]: rows of `head`, the target's own pick first
    weights: mx.array  # like `labels`; they sum to 1, and are 0 past the end of a reply


def _load(path: Path) -> dict[str, mx.array]:
    arrays: Any = mx.load(str(path))
    return arrays


class Corpus:
    """Replies are read when a step needs them, so memory does not grow with their number."""

    def __init__(self, paths: Sequence[Path], target: Decoder, sizes: Sizes, mask_token: int) -> None:
        self._target, self._sizes, self._mask_token = target, sizes, mask_token
        self._counts = np.full(target.vocab_size, 0.1)
        self.paths, self.lengths = [], []
        for path in paths:
            check_safetensors(path)
            labels = np.array(_load(path)["label_ids"])
            if len(labels) > 1:  # an anchor, and a token to predict
                self.paths.append(path)
                self.lengths.append(len(labels))
                np.add.at(self._counts, labels.flatten(), 1)
        self.feature_scales = self._measure_scales()

    def _measure_scales(self) -> mx.array:
        """1 / RMS of each tapped channel, without position 0, whose activations dwarf the rest."""
        squares = mx.zeros(self._sizes.taps * self._sizes.hidden)
        for path in (sample := self.paths[:SCALE_SAMPLE]):
            squares += _load(path)["states"][1:, : squares.size].astype(mx.float32).square().mean(axis=0)
            mx.eval(squares)
        scales = mx.rsqrt(squares / max(len(sample), 1) + 1e-12)
        mx.eval(scales)
        return scales

    def batch(self, replies: Sequence[int], rng: np.random.Generator) -> Batch:
        hidden, depths = self._sizes.hidden, np.arange(self._sizes.block - 1)
        anchors, features, finals, paths, labels, weights = [], [], [], [], [], []
        for reply in replies:
            arrays = _load(self.paths[reply])
            tokens, ids, logprobs = (np.array(arrays[name]) for name in ("tokens", "label_ids", "label_logprobs"))
            first = len(tokens) - len(ids)
            chosen = np.resize(rng.permutation(len(ids) - 1), ANCHORS)  # counted within the reply
            anchors.append(first + chosen)
            features.append(arrays["states"][: first + int(chosen.max()), :-hidden])
            finals.append(arrays["states"][mx.array(first + chosen - 1), -hidden:])
            ahead = chosen[:, None] + depths + 1
            clipped = np.minimum(ahead, len(ids) - 1)
            paths.append(tokens[first + clipped - 1])
            labels.append(ids[clipped])
            soft = np.exp((logprobs[clipped] - logprobs[clipped][..., :1]) / LABEL_TEMPERATURE)
            soft *= (1 - HARD_LABEL_SHARE) / soft.sum(axis=-1, keepdims=True)
            soft[..., 0] += HARD_LABEL_SHARE
            weights.append(soft * ((ahead < len(ids)) * np.exp(-depths / DEPTH_DECAY))[..., None])

        embed = self._target.embedding.rows
        inputs = Inputs(
            lengths=[part.shape[0] for part in features],
            anchors=np.stack(anchors),
            features=mx.concatenate(features).astype(mx.float32) * self.feature_scales,
            finals=mx.concatenate(finals).astype(mx.float32),
            paths=embed(mx.array(np.concatenate(paths).flatten())).astype(mx.float32).reshape(-1, len(depths), hidden),
            mask=embed(mx.array([self._mask_token]))[0].astype(mx.float32),
        )
        all_labels, all_weights = (np.concatenate(part).reshape(-1, labels[0].shape[-1]) for part in (labels, weights))
        vocabulary, bias = self._sample_vocabulary(np.unique(all_labels), rng)
        return Batch(
            inputs,
            head=self._target.head.rows(mx.array(vocabulary)).astype(mx.float32),
            logit_bias=mx.array(bias, mx.float32),
            labels=mx.array(np.searchsorted(vocabulary, all_labels), mx.int32),
            weights=mx.array(all_weights / all_weights.sum(), mx.float32),
        )

    def _sample_vocabulary(self, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The labels and a sample of other tokens, each of which stands for 1 / (its chance) like it."""
        chances = np.sqrt(self._counts)
        chances[labels] = 0
        spare = max(SAMPLED_VOCABULARY - len(labels), SAMPLED_VOCABULARY // 4)
        chances = np.minimum(chances * spare / max(chances.sum(), 1e-9), 1)
        chances[labels] = 1
        vocabulary = np.flatnonzero(rng.random(len(chances)) < chances)
        return vocabulary, -np.log(chances[vocabulary])
