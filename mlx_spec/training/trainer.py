"""The training steps. A step depends only on the seed and its number, so a resumed run equals an unbroken one."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors, write_safetensors
from mlx_spec.training import optimizer
from mlx_spec.training.batches import Batcher, Corpus, TrainingBatch
from mlx_spec.training.initialize import Parameters, TrainablePair
from mlx_spec.training.loss import chain_length, pair_loss
from mlx_spec.training.network import Network

FORMAT_VERSION = 1
BATCHES, SEQUENCES = 2, 4  # a step has so many batches, each of so many sequences
WARM_UP, DECAY, NEARNESS = 0.02, 0.7, 0.4  # shares of the run
TUNING_RATE = 0.5  # of the full rate, for parameters that have been trained before


class Trainer:
    def __init__(self, pair: TrainablePair, batcher: Batcher, is_tuning: bool, seed: int) -> None:
        self._batcher, self._is_tuning, self._seed = batcher, is_tuning, seed
        self._ops = batcher.target.backend.training_ops()
        self._pair = pair._replace(parameters=_with_scaled_fc(pair.parameters, 1 / batcher.scales if is_tuning else 1))
        self._states = {name: optimizer.initial_state(value) for name, value in pair.parameters.items()}
        self.step = 0
        self.counts = np.zeros(pair.dflash.vocab_size)  # of the tokens in the replies, as in a Corpus
        mx.eval(self._pair.parameters, self._states, batcher.scales, pair.dflash.rope.periods)

    @property
    def pair(self) -> TrainablePair:
        """As it is run, on features that are not scaled."""
        return self._pair._replace(parameters=_with_scaled_fc(self._pair.parameters, self._batcher.scales))

    def _nearness(self, steps: int) -> float:
        return 0 if self._is_tuning else max(0, 1 - self.step / steps / NEARNESS)

    def train_step(self, corpus: Corpus, steps: int) -> float:
        """One of so many `steps`. Returns the Weaver's loss."""
        rate = min((self.step + 1) / max(WARM_UP * steps, 5), 1, (1 - self.step / steps) / DECAY)
        rate *= TUNING_RATE if self._is_tuning else 1
        lengths, parameters = np.array(corpus.lengths), self._pair.parameters

        def losses(traced: Parameters, batch: TrainingBatch) -> tuple[mx.array, mx.array]:
            return pair_loss(Network(self._pair._replace(parameters=traced), self._ops), batch, self._nearness(steps))

        def gradients(number: int) -> Any:
            rng = np.random.default_rng([self._seed, self.step, number])
            replies = rng.choice(len(lengths), SEQUENCES, p=lengths / lengths.sum())
            # A copy, because MLX puts its tracers into the dict that it is given.
            return mx.value_and_grad(losses)(dict(parameters), self._batcher.batch(corpus, replies.tolist(), rng))

        results = self._ops.evaluate_each(gradients, range(BATCHES))
        loss = sum(result[0][1].item() for result in results) / BATCHES
        if not np.isfinite(loss):
            raise MlxSpecError(f"The loss overflowed at step {self.step}. Try --precise, or another --seed.")

        def update(name: str) -> list[mx.array]:
            first, *others = (result[1][name] for result in results)
            return optimizer.update(parameters[name], self._states[name], sum(others, first), self.step, rate)

        names = sorted(parameters, key=lambda name: -parameters[name].size)
        for name, updated in zip(names, self._ops.evaluate_each(update, names), strict=True):
            parameters[name], self._states[name] = updated
        self.counts += corpus.counts / corpus.counts.sum()
        self.step += 1
        return loss

    def validate(self, corpus: Corpus, steps: int) -> float:
        def measure(first: int) -> mx.array:
            replies = range(first, min(first + SEQUENCES, len(corpus.paths)))
            batch = self._batcher.batch(corpus, replies, np.random.default_rng(first))
            return chain_length(Network(self._pair, self._ops), batch, self._nearness(steps)) * len(replies)

        totals = self._ops.evaluate_each(measure, range(0, len(corpus.paths), SEQUENCES))
        return sum(map(float, totals)) / len(corpus.paths)

    def save(self, path: Path) -> None:
        arrays = {**self._pair.parameters, **{f"state.{name}": state for name, state in self._states.items()}}
        arrays["counts"] = mx.array(self.counts.view(np.uint32))  # MLX would round float64
        write_safetensors(path, arrays, {"format_version": str(FORMAT_VERSION), "step": str(self.step)})

    def restore(self, path: Path) -> None:
        metadata = check_safetensors(path)
        if metadata.get("format_version") != str(FORMAT_VERSION):
            raise MlxSpecError(f"{path} was written by a later mlx-spec. Upgrade it, or choose another --out.")
        arrays: Any = mx.load(str(path))
        self.step, self.counts = int(metadata["step"]), np.array(arrays["counts"]).view(np.float64)
        self._pair = self._pair._replace(parameters={name: arrays[name] for name in self._states})
        self._states = {name: arrays[f"state.{name}"] for name in self._states}
        mx.eval(self._pair.parameters, self._states)


def _with_scaled_fc(parameters: Parameters, scales: mx.array | float) -> Parameters:
    return {name: value * scales if name == "fc.weight" else value for name, value in parameters.items()}
