"""Muon for matrices and Adam for vectors. Each call updates one parameter, so that CPU cores can share the work."""

import math

import mlx.core as mx

from mlx_spec.kernels.compilation import compiled

MUON_LEARNING_RATE = 0.016
MUON_MOMENTUM = 0.92
MUON_WEIGHT_DECAY = 0.05
ADAM_LEARNING_RATE = 0.008
ADAM_BETAS = (0.9, 0.98)
ADAM_EPS = 1e-10
# MLX's Muon orthogonalizes whole matrices, which on a CPU costs as much as the gradients do. Ours orthogonalizes bands
# of at most this many rows.
MAX_BAND_ROWS = 320
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4


def initial_state(parameter: mx.array) -> mx.array:
    """Return zeros for Muon's momentum, or for Adam's two moments stacked in one array."""
    if parameter.ndim == 2:
        return mx.zeros(parameter.shape)
    return mx.zeros((2, parameter.size))


@compiled()
def update(
    parameter: mx.array, state: mx.array, gradient: mx.array, step: mx.array, rate_scale: mx.array
) -> tuple[mx.array, mx.array]:
    """Return a parameter and its optimizer state after one step.

    Args:
        parameter: A matrix or a vector.
        state: What `initial_state` or the previous update returned for it.
        gradient: The gradient of the loss.
        step: The number of steps before this one.
        rate_scale: The fraction of the full learning rate to use. Like `step` it is an array, so that one trace serves
            all steps.
    """
    if parameter.ndim == 2:
        return _muon_update(parameter, state, gradient, rate_scale)
    return _adam_update(parameter, state, gradient, step, rate_scale)


def _muon_update(
    parameter: mx.array, momentum: mx.array, gradient: mx.array, rate_scale: mx.array
) -> tuple[mx.array, mx.array]:
    momentum = MUON_MOMENTUM * momentum + gradient
    outputs, inputs = parameter.shape
    rate = MUON_LEARNING_RATE * rate_scale
    step_size = rate * max(1, outputs / inputs) ** 0.5
    direction = _orthogonalize(gradient + MUON_MOMENTUM * momentum)  # Nesterov momentum
    return (1 - rate * MUON_WEIGHT_DECAY) * parameter - step_size * direction, momentum


def _adam_update(
    parameter: mx.array, moments: mx.array, gradient: mx.array, step: mx.array, rate_scale: mx.array
) -> tuple[mx.array, mx.array]:
    betas = mx.array(ADAM_BETAS)[:, None]
    moments = betas * moments + (1 - betas) * mx.stack([gradient, gradient.square()])
    mean, mean_square = moments / (1 - betas ** (step + 1))
    return parameter - ADAM_LEARNING_RATE * rate_scale * mean / (mean_square.sqrt() + ADAM_EPS), moments


def _orthogonalize(matrix: mx.array) -> mx.array:
    """Bring the singular values of each band of rows close to 1, by Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    rows, columns = x.shape
    x = x.reshape(_band_count(rows), -1, columns)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    identity = mx.eye(x.shape[1])
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.swapaxes(1, 2)
        scale = mx.array(1.0)
        if iteration == 0:
            # The singular values must start at 1 or below. The Gram matrix's norm gives a close bound on the largest.
            scale = mx.rsqrt(mx.linalg.norm(gram, axis=[1, 2], keepdims=True) + 1e-24)
            gram = gram * scale.square()
        x = (scale * (a * identity + b * gram + c * (gram @ gram))) @ x
    x = x.reshape(rows, columns)
    return x.T if is_tall else x


def _band_count(rows: int) -> int:
    """Return the smallest number of equal bands of at most `MAX_BAND_ROWS` rows."""
    bands = math.ceil(rows / MAX_BAND_ROWS)
    while rows % bands != 0:
        bands += 1
    return bands
