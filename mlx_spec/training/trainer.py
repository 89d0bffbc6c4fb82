"""Runs training steps, and saves and restores checkpoints.

A step's random draws depend only on the seed and the step's number, so a resumed run equals an uninterrupted one.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors, write_safetensors
from mlx_spec.training import optimizer
from mlx_spec.training.batches import Batcher, Corpus, TrainingBatch
from mlx_spec.training.loss import chain_tokens_per_pass, pair_loss
from mlx_spec.training.network import Network
from mlx_spec.training.parameters import Parameters, TrainablePair

FORMAT_VERSION = 1
BATCHES_PER_STEP = 2
REPLIES_PER_BATCH = 4

# These are shares of the run's steps.
WARMUP_SHARE = 0.02  # The learning rate rises over the first steps,
DECAY_SHARE = 0.7  # and falls to zero over the last.
LOCALITY_BIAS_SHARE = 0.4  # A new drafter's bias toward nearby positions fades out over the first steps.

MIN_WARMUP_STEPS = 5
TUNING_RATE_SCALE = 0.5  # a factor on the learning rate, for parameters that have been trained before


class Trainer:
    """Holds the parameters and the optimizer's state.

    During training, the auxiliary hidden states are scaled to an RMS of 1 in each channel. Outside it they are not, so
    the scales are folded into the weight of `fc`, the projection that takes those states.

    Attributes:
        step: The number of steps that are done.
        token_mass: `[vocabulary]`, each token's share of a corpus's `token_mass`, summed over those steps.
    """

    def __init__(self, pair: TrainablePair, batcher: Batcher, is_tuning: bool, seed: int) -> None:
        """Start from `pair`. `is_tuning` says that its parameters have been trained before."""
        self._batcher = batcher
        self._is_tuning = is_tuning
        self._seed = seed
        self._ops = batcher.target.backend.training_ops()
        fc_scales = 1 / batcher.aux_scales if is_tuning else 1
        self._pair = pair._replace(parameters=_with_scaled_fc(pair.parameters, fc_scales))
        self._optimizer_states = {name: optimizer.initial_state(value) for name, value in pair.parameters.items()}
        self.step = 0
        self.token_mass = np.zeros(pair.dflash.vocab_size)
        # The threads of `evaluate_each` may read only arrays that are already evaluated.
        mx.eval(self._pair.parameters, self._optimizer_states, batcher.aux_scales, pair.dflash.rope.periods)

    @property
    def pair(self) -> TrainablePair:
        """The pair for inference, which takes auxiliary hidden states that are not scaled."""
        return self._pair._replace(parameters=_with_scaled_fc(self._pair.parameters, self._batcher.aux_scales))

    def train_step(self, corpus: Corpus, total_steps: int) -> float:
        """Run the next of `total_steps` steps on replies from `corpus`, and return the Weaver's loss."""

        def run_batch(batch_index: int) -> tuple[tuple[mx.array, mx.array], Parameters]:
            return self._losses_and_gradients(corpus, batch_index, total_steps)

        results = self._ops.evaluate_each(run_batch, range(BATCHES_PER_STEP))
        weaver_losses = [float(weaver_loss) for (_, weaver_loss), _ in results]
        loss = sum(weaver_losses) / BATCHES_PER_STEP
        if not np.isfinite(loss):
            raise MlxSpecError(f"The loss overflowed at step {self.step}. Try --precise, or another --seed.")
        self._apply_gradients([gradients for _, gradients in results], self._rate_scale(total_steps))
        self.token_mass += corpus.token_mass / corpus.token_mass.sum()
        self.step += 1
        return loss

    def _losses_and_gradients(
        self, corpus: Corpus, batch_index: int, total_steps: int
    ) -> tuple[tuple[mx.array, mx.array], Parameters]:
        """Draw one of this step's batches, and return what `pair_loss` gives for it, with the gradients."""
        rng = np.random.default_rng([self._seed, self.step, batch_index])
        lengths = np.array(corpus.lengths)
        replies = rng.choice(len(lengths), REPLIES_PER_BATCH, p=lengths / lengths.sum())

        def losses(parameters: Parameters, batch: TrainingBatch) -> tuple[mx.array, mx.array]:
            network = Network(self._pair._replace(parameters=parameters), self._ops)
            return pair_loss(network, batch, self._locality_bias(total_steps))

        # The dictionary is copied, because MLX puts its tracers into the one that it is given.
        parameters = dict(self._pair.parameters)
        return mx.value_and_grad(losses)(parameters, self._batcher.batch(corpus, replies.tolist(), rng))

    def _apply_gradients(self, gradients_by_batch: list[Parameters], rate_scale: float) -> None:
        parameters = self._pair.parameters

        def update(name: str) -> tuple[mx.array, mx.array]:
            first, *others = (gradients[name] for gradients in gradients_by_batch)
            gradient = sum(others, start=first)
            return optimizer.update(parameters[name], self._optimizer_states[name], gradient, self.step, rate_scale)

        # The largest go first, so that the cores finish at about the same time.
        names = sorted(parameters, key=lambda name: -parameters[name].size)
        for name, (parameter, state) in zip(names, self._ops.evaluate_each(update, names), strict=True):
            parameters[name] = parameter
            self._optimizer_states[name] = state

    def _rate_scale(self, total_steps: int) -> float:
        """Return the fraction of the full learning rate for the current step."""
        warmup = (self.step + 1) / max(WARMUP_SHARE * total_steps, MIN_WARMUP_STEPS)
        decay = (1 - self.step / total_steps) / DECAY_SHARE
        scale = min(warmup, 1, decay)
        return scale * TUNING_RATE_SCALE if self._is_tuning else scale

    def _locality_bias(self, total_steps: int) -> float:
        if self._is_tuning:
            return 0
        return max(0, 1 - self.step / total_steps / LOCALITY_BIAS_SHARE)

    def validate(self, corpus: Corpus, total_steps: int) -> float:
        """Return the mean of `chain_tokens_per_pass` over all replies of `corpus`. Every call uses the same anchors."""
        reply_count = len(corpus.paths)

        def batch_total(first_reply: int) -> mx.array:
            replies = range(first_reply, min(first_reply + REPLIES_PER_BATCH, reply_count))
            batch = self._batcher.batch(corpus, replies, np.random.default_rng(first_reply))
            network = Network(self._pair, self._ops)
            return chain_tokens_per_pass(network, batch, self._locality_bias(total_steps)) * len(replies)

        totals = self._ops.evaluate_each(batch_total, range(0, reply_count, REPLIES_PER_BATCH))
        return sum(map(float, totals)) / reply_count

    def save(self, path: Path) -> None:
        """Write a checkpoint with all that `restore` needs to continue from this step."""
        arrays = dict(self._pair.parameters)
        for name, state in self._optimizer_states.items():
            arrays[f"state.{name}"] = state
        arrays["counts"] = mx.array(self.token_mass.view(np.uint32))  # MLX would round float64 to float32.
        write_safetensors(path, arrays, {"format_version": str(FORMAT_VERSION), "step": str(self.step)})

    def restore(self, path: Path) -> None:
        """Continue from a checkpoint that `save` wrote."""
        metadata = check_safetensors(path)
        if metadata.get("format_version") != str(FORMAT_VERSION):
            raise MlxSpecError(f"{path} was written by a later mlx-spec. Upgrade mlx-spec, or choose another --out.")
        arrays = mx.load(str(path))
        assert isinstance(arrays, dict)
        names = list(self._optimizer_states)
        self.step = int(metadata["step"])
        self.token_mass = np.array(arrays["counts"]).view(np.float64)
        self._pair = self._pair._replace(parameters={name: arrays[name] for name in names})
        self._optimizer_states = {name: arrays[f"state.{name}"] for name in names}
        mx.eval(self._pair.parameters, self._optimizer_states)


def _with_scaled_fc(parameters: Parameters, scales: mx.array | float) -> Parameters:
    """Return a copy of `parameters` in which each input channel of `fc` is multiplied by its scale."""
    scaled = dict(parameters)
    if "fc.weight" in scaled:  # It is missing if only the Weaver is trained.
        scaled["fc.weight"] = scaled["fc.weight"] * scales
    return scaled
