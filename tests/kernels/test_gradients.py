import mlx.core as mx
import numpy as np
import pytest

from mlx_spec.kernels.gradients import TrainingOps
from tests.support.models import assert_close

RNG = np.random.default_rng(0)
X, Y, PROBE = (mx.array(RNG.standard_normal((6, 37)), mx.float32) for _ in range(3))
MASK = mx.where(Y[:3] > 1, -mx.inf, Y[:3])
LABELS = mx.array(RNG.integers(0, 37, (6, 4)), mx.int32)
OPERATIONS = {
    "softmax": lambda ops, x, y: ops.softmax(x * y, MASK),
    "swiglu": lambda ops, x, y: ops.swiglu(x, y),
    "rms_norm": lambda ops, x, y: ops.rms_norm(x, y[0], 1e-6),
    "cross_entropy": lambda ops, x, y: ops.cross_entropy(x * y, LABELS, mx.abs(PROBE[:, :4]))[:, None],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_value_and_gradients_match_autograd(cpu, name):
    def value_and_gradients(ops):
        return mx.value_and_grad(lambda x, y: (OPERATIONS[name](ops, x, y) * PROBE).mean(), argnums=(0, 1))(X, Y)

    value, gradients = value_and_gradients(cpu.training_ops())
    expected, expected_gradients = value_and_gradients(TrainingOps())
    assert_close(value, expected, 1e-5)
    assert_close(mx.stack(gradients), mx.stack(expected_gradients), 1e-6)
