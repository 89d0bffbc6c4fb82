"""Muon for matrices and Adam for vectors, as functions of one parameter so that cores can share the work."""

import mlx.core as mx

MUON_RATE, MOMENTUM = 0.016, 0.92
ADAM_RATE, ADAM_BETAS = 0.008, (0.9, 0.98)
# MLX's Muon orthogonalises whole matrices, which on a CPU costs as much as the gradients do.
BAND_ROWS = 320
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def initial_state(parameter: mx.array) -> mx.array:
    return mx.zeros(parameter.shape if parameter.ndim == 2 else (2, parameter.size))


def update(parameter: mx.array, state: mx.array, gradient: mx.array, step: int, rate: float) -> list[mx.array]:
    """The parameter and its state after step number `step`, counted from 0, at a fraction `rate` of full speed."""
    if parameter.ndim == 2:
        state = MOMENTUM * state + gradient
        size = MUON_RATE * rate * max(1, parameter.shape[0] / parameter.shape[1]) ** 0.5
        return [parameter - size * _orthogonalize(gradient + MOMENTUM * state), state]
    betas = mx.array(ADAM_BETAS)[:, None]
    state = betas * state + (1 - betas) * mx.stack([gradient, gradient.square()])
    mean, square = state / (1 - betas ** (step + 1))
    return [parameter - ADAM_RATE * rate * mean / (square.sqrt() + 1e-10), state]


def _orthogonalize(matrix: mx.array) -> mx.array:
    """Brings the singular values of each band of rows close to 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    bands = next(n for n in range(-(-x.shape[0] // BAND_ROWS), x.shape[0] + 1) if x.shape[0] % n == 0)
    x = x.reshape(bands, -1, x.shape[1])
    a, b, c = NEWTON_SCHULZ
    identity = mx.eye(x.shape[1])
    for iteration in range(4):
        gram = x @ x.swapaxes(1, 2)
        scale = mx.array(1.0)
        if iteration == 0:  # the Gram matrix's norm bounds the largest singular value closely
            scale = mx.rsqrt(mx.linalg.norm(gram, axis=[1, 2], keepdims=True) + 1e-24)
            gram = gram * scale.square()
        x = (scale * (a * identity + b * gram + c * (gram @ gram))) @ x
    x = x.reshape(-1, x.shape[2])
    return x.T if tall else x
