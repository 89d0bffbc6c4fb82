"""The training steps. A step depends only on the seed and its number, so a resumed run equals an unbroken one."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors, write_safetensors
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.training import optimizer
from mlx_spec.training.batches import Batch, Corpus
from mlx_spec.training.network import WEAVER, Network, Parameters, Sizes, initial_parameters

FORMAT_VERSION = 1
BATCHES, SEQUENCES = 2, 4  # a step has so many batches, each of so many sequences
WARM_UP, DECAY, NEARNESS = 0.02, 0.7, 0.4  # shares of the run
HELD_OUT = 32  # replies, and at most a tenth of all


def pair_logits(network: Network, batch: Batch, nearness: float = 0.0) -> tuple[mx.array, mx.array]:
    """DFlash's logits and the Weaver's, each `[all anchors * (block - 1), sampled vocabulary]`."""
    hidden = network.draft_hidden(batch.inputs, nearness)
    drafted = hidden.flatten(0, 1) @ batch.head.T + batch.logit_bias
    narrow_head = batch.head @ network.parameters[WEAVER + "lm_head_query_in.weight"]
    return drafted, mx.stop_gradient(drafted) + network.weaver_states(batch.inputs, hidden).flatten(
        0, 1
    ) @ narrow_head.T


class Trainer:
    def __init__(self, corpus: Corpus, sizes: Sizes, ops: TrainingOps, steps: int, seed: int) -> None:
        self._corpus, self._sizes, self._ops, self._steps, self._seed = corpus, sizes, ops, steps, seed
        self._held_out = min(HELD_OUT, max(1, len(corpus.paths) // 10))
        if len(corpus.paths) <= self._held_out:
            raise MlxSpecError("The model wrote too little to train on. Raise --replies or --max-tokens.")
        self.step = 0
        self.parameters = initial_parameters(sizes, seed)
        self._states = {name: optimizer.initial_state(value) for name, value in self.parameters.items()}
        mx.eval(self.parameters, self._states)

    def train_step(self) -> float:
        """Returns the Weaver's loss."""
        done = self.step / self._steps
        rate = min((self.step + 1) / (WARM_UP * self._steps), 1, (1 - done) / DECAY)
        lengths = np.array(self._corpus.lengths[self._held_out :])

        def losses(parameters: Parameters, batch: Batch) -> tuple[mx.array, mx.array]:
            logits = pair_logits(Network(self._sizes, parameters, self._ops), batch, max(0, 1 - done / NEARNESS))
            drafted, woven = (self._ops.cross_entropy(x, batch.labels, batch.weights) for x in logits)
            return drafted + woven, woven

        def gradients(number: int) -> Any:
            rng = np.random.default_rng([self._seed, self.step, number])
            replies = self._held_out + rng.choice(len(lengths), SEQUENCES, p=lengths / lengths.sum())
            # A copy, because MLX puts its tracers into the dict that it is given.
            return mx.value_and_grad(losses)(dict(self.parameters), self._corpus.batch(replies.tolist(), rng))

        results = self._ops.evaluate_each(gradients, range(BATCHES))

        def update(name: str) -> list[mx.array]:
            first, *others = (result[1][name] for result in results)
            return optimizer.update(self.parameters[name], self._states[name], sum(others, first), self.step, rate)

        names = sorted(self.parameters, key=lambda name: -self.parameters[name].size)
        for name, updated in zip(names, self._ops.evaluate_each(update, names), strict=True):
            self.parameters[name], self._states[name] = updated
        self.step += 1
        return sum(result[0][1].item() for result in results) / BATCHES

    def validate(self) -> float:
        """The tokens per pass of the Weaver's best chain on held-out replies, within a sampled vocabulary."""

        def chain_length(first: int) -> mx.array:
            replies = range(first, min(first + SEQUENCES, self._held_out))
            batch = self._corpus.batch(replies, np.random.default_rng(first))
            _, logits = pair_logits(Network(self._sizes, self.parameters, self._ops), batch)
            right = (mx.argmax(logits - batch.logit_bias, axis=-1) == batch.labels[:, 0]) & (batch.weights[:, 0] > 0)
            return 1 + mx.cumprod(right.reshape(-1, self._sizes.block - 1).astype(mx.int32), axis=1).sum(axis=1).mean()

        return mx.stack(self._ops.evaluate_each(chain_length, range(0, self._held_out, SEQUENCES))).mean().item()  # type: ignore[return-value]

    def save(self, path: Path) -> None:
        arrays = {**self.parameters, **{f"state.{name}": state for name, state in self._states.items()}}
        write_safetensors(path, arrays, {"format_version": str(FORMAT_VERSION), "step": str(self.step)})

    def restore(self, path: Path) -> None:
        metadata = check_safetensors(path)
        if metadata.get("format_version") != str(FORMAT_VERSION):
            raise MlxSpecError(f"{path} was written by a later mlx-spec. Upgrade it, or choose another --out.")
        arrays: Any = mx.load(str(path))
        self.step = int(metadata["step"])
        self.parameters = {name: arrays[name] for name in self.parameters}
        self._states = {name: arrays[f"state.{name}"] for name in self.parameters}
        mx.eval(self.parameters, self._states)
