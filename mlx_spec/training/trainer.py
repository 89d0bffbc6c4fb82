"""Runs training steps, and saves and restores checkpoints.

A step's random draws depend only on the seed and the step's number, so a resumed run equals an uninterrupted one.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors, read_safetensors, write_safetensors
from mlx_spec.kernels.compilation import compiled
from mlx_spec.training import optimizer
from mlx_spec.training.batches import Batcher, TrainingBatch
from mlx_spec.training.export import as_stored
from mlx_spec.training.features import Features
from mlx_spec.training.loss import chain_tokens_per_pass, pair_loss
from mlx_spec.training.network import Network
from mlx_spec.training.parameters import Parameters, TrainablePair
from mlx_spec.training.window import REPLIES_PER_STEP, ReplyWindow

FORMAT_VERSION = 1
BATCHES_PER_STEP = 2
REPLIES_PER_BATCH = REPLIES_PER_STEP // BATCHES_PER_STEP

# These are shares of the training.
WARMUP_SHARE = 0.02  # The learning rate rises at its start,
DECAY_SHARE = 0.7  # and falls to zero toward its end.
LOCALITY_BIAS_SHARE = 0.4  # A new drafter's bias toward nearby positions fades out at its start.
QUANTIZATION_AWARE_SHARE = 0.15  # At its end, a pair that will be stored quantized runs with quantized weights.

MIN_WARMUP_STEPS = 5
TUNING_RATE_SCALE = 0.5  # a factor on the learning rate, for parameters that have been trained before

Losses = tuple[mx.array, mx.array]  # what `pair_loss` returns


class Trainer:
    """Holds the parameters and the optimizer's state.

    During training, the auxiliary hidden states are scaled to an RMS of 1 in each channel. Outside it they are not, so
    the scales are folded into the weight of `fc`, the projection that takes those states.

    Attributes:
        step: The number of steps that are done.
        token_mass: `[vocabulary]`, each token's share of the probability in a step's soft labels, summed over those
            steps.
    """

    def __init__(self, pair: TrainablePair, batcher: Batcher, is_tuning: bool, bits: int | None, seed: int) -> None:
        """Start from `pair`.

        Args:
            pair: The initial parameters.
            batcher: Builds the batches.
            is_tuning: Whether the parameters have been trained before.
            bits: The width to which the result will be quantized, or None.
            seed: Decides the replies and the anchors of each step.
        """
        self._batcher = batcher
        self._is_tuning = is_tuning
        self._bits = bits
        self._seed = seed
        self._ops = batcher.target.backend.training_ops()
        fc_scales = 1 / batcher.aux_scales if is_tuning else 1
        self._pair = pair._replace(parameters=_with_scaled_fc(pair.parameters, fc_scales))
        self._optimizer_states = {name: optimizer.initial_state(value) for name, value in pair.parameters.items()}
        self._losses_and_gradients = _differentiated_loss(Network(pair._replace(parameters={}), self._ops))
        self.step = 0
        self.token_mass = np.zeros(pair.dflash.vocab_size)
        # The threads of `evaluate_each` may read only arrays that are already evaluated.
        mx.eval(self._pair.parameters, self._optimizer_states, batcher.aux_scales, pair.dflash.rope.periods)

    @property
    def pair(self) -> TrainablePair:
        """The pair for inference, which takes auxiliary hidden states that are not scaled."""
        return self._pair._replace(parameters=_with_scaled_fc(self._pair.parameters, self._batcher.aux_scales))

    def train_step(self, window: ReplyWindow, progress: float) -> float:
        """Run the next step, and return the Weaver's loss. `progress` is the share of the training that is done."""
        replies = window.draw(progress, np.random.default_rng([self._seed, self.step]))
        parameters = self._working_parameters(progress)

        def run_batch(batch_index: int) -> tuple[Losses, Parameters]:
            rng = np.random.default_rng([self._seed, self.step, 1 + batch_index])
            batch = self._batcher.batch(replies[batch_index::BATCHES_PER_STEP], rng, self._locality_bias(progress))
            # The dictionary is copied, because MLX puts its tracers into the one that it is given.
            return self._losses_and_gradients(dict(parameters), batch)

        results = self._ops.evaluate_each(run_batch, range(BATCHES_PER_STEP))
        weaver_losses = [float(weaver_loss) for (_, weaver_loss), _ in results]
        loss = sum(weaver_losses) / BATCHES_PER_STEP
        if not np.isfinite(loss):
            raise MlxSpecError(f"The loss overflowed at step {self.step}. Try --precise, or another --seed.")
        self._apply_gradients([gradients for _, gradients in results], self._rate_scale(progress))
        positions = sum(reply.length for reply in replies)
        for reply in replies:
            np.add.at(self.token_mass, reply.label_ids, np.exp(reply.label_logprobs) / positions)
        self.step += 1
        return loss

    def _working_parameters(self, progress: float) -> Parameters:
        """Return the parameters that the network runs with.

        Toward the end these are quantized, as they will be stored. Their gradients are then applied to the exact
        parameters, which is known as the straight-through estimator.
        """
        bits = self._bits
        if bits is None or progress < 1 - QUANTIZATION_AWARE_SHARE:
            return self._pair.parameters
        scales = self._batcher.aux_scales

        def quantize(name: str) -> mx.array:
            value = self._pair.parameters[name]
            return as_stored(value * scales, bits) / scales if name == "fc.weight" else as_stored(value, bits)

        names = list(self._pair.parameters)
        return dict(zip(names, self._ops.evaluate_each(quantize, names), strict=True))

    def _apply_gradients(self, gradients_by_batch: list[Parameters], rate_scale: float) -> None:
        parameters = self._pair.parameters
        step = mx.array(self.step)
        rate = mx.array(rate_scale)

        def update(name: str) -> tuple[mx.array, mx.array]:
            first, *others = (gradients[name] for gradients in gradients_by_batch)
            gradient = sum(others, start=first)
            return optimizer.update(parameters[name], self._optimizer_states[name], gradient, step, rate)

        # The largest go first, so that the cores finish at about the same time.
        names = sorted(parameters, key=lambda name: -parameters[name].size)
        for name, (parameter, state) in zip(names, self._ops.evaluate_each(update, names), strict=True):
            parameters[name] = parameter
            self._optimizer_states[name] = state

    def _rate_scale(self, progress: float) -> float:
        """Return the fraction of the full learning rate for the current step."""
        warmup = min(self.step + 1, 1 + MIN_WARMUP_STEPS * progress / WARMUP_SHARE) / MIN_WARMUP_STEPS
        decay = (1 - progress) / DECAY_SHARE
        scale = min(warmup, 1, decay)
        return scale * TUNING_RATE_SCALE if self._is_tuning else scale

    def _locality_bias(self, progress: float) -> float:
        if self._is_tuning:
            return 0
        return max(0, 1 - progress / LOCALITY_BIAS_SHARE)

    def validate(self, replies: Sequence[Features], progress: float) -> float:
        """Return the mean of `chain_tokens_per_pass` over `replies`. Every call uses the same anchors."""
        network = Network(self._pair._replace(parameters=self._working_parameters(progress)), self._ops)

        def batch_total(first: int) -> mx.array:
            some = replies[first : first + REPLIES_PER_BATCH]
            batch = self._batcher.batch(some, np.random.default_rng(first), self._locality_bias(progress))
            return chain_tokens_per_pass(network, batch) * len(some)

        totals = self._ops.evaluate_each(batch_total, range(0, len(replies), REPLIES_PER_BATCH))
        return sum(map(float, totals)) / len(replies)

    def save(self, path: Path) -> None:
        """Write a checkpoint with all that `restore` needs to continue from this step."""
        arrays = dict(self._pair.parameters)
        for name, state in self._optimizer_states.items():
            arrays[f"state.{name}"] = state
        arrays["counts"] = mx.array(self.token_mass.view(np.uint32))  # MLX would round float64 to float32.
        write_safetensors(
            path, arrays, {"format_version": str(FORMAT_VERSION), "step": str(self.step)}, is_private=True
        )

    def restore(self, path: Path) -> None:
        """Continue from a checkpoint that `save` wrote."""
        metadata = check_safetensors(path)
        if metadata.get("format_version") != str(FORMAT_VERSION):
            raise MlxSpecError(f"{path} was written by a later mlx-spec. Upgrade mlx-spec, or choose another --out.")
        arrays = read_safetensors(path)
        names = list(self._optimizer_states)
        self.step = int(metadata["step"])
        self.token_mass = np.array(arrays["counts"]).view(np.float64)
        self._pair = self._pair._replace(parameters={name: arrays[name] for name in names})
        self._optimizer_states = {name: arrays[f"state.{name}"] for name in names}
        mx.eval(self._pair.parameters, self._optimizer_states)


def _differentiated_loss(network: Network) -> Callable[[Parameters, TrainingBatch], tuple[Losses, Parameters]]:
    """Return a function that gives the losses and their gradients for `network` with other parameters."""

    def losses(parameters: Parameters, batch: TrainingBatch) -> Losses:
        return pair_loss(Network(network.pair._replace(parameters=parameters), network.ops), batch)

    @compiled()
    def losses_and_gradients(parameters: Parameters, batch: TrainingBatch) -> tuple[Losses, Parameters]:
        return mx.value_and_grad(losses)(parameters, batch)

    return losses_and_gradients


def _with_scaled_fc(parameters: Parameters, scales: mx.array | float) -> Parameters:
    """Return a copy of `parameters` in which each input channel of `fc` is multiplied by its scale."""
    scaled = dict(parameters)
    if "fc.weight" in scaled:  # It is missing if only the Weaver is trained.
        scaled["fc.weight"] = scaled["fc.weight"] * scales
    return scaled
