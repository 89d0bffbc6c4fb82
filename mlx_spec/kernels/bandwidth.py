"""How fast the device that decodes can read memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.cpu.library import MAX_THREADS, usable_cores
from mlx_spec.kernels.select import on_gpu
from mlx_spec.kernels.stream import engine_stream

SIZE = 2**28  # bytes: far more than any cache holds
REPEATS = 8


def read_bandwidth() -> float:
    """Bytes a second, at best."""
    threads, seconds = 1 if on_gpu() else min(usable_cores(), MAX_THREADS), []
    with engine_stream(), ThreadPoolExecutor(threads) as pool:
        mx.eval(data := mx.contiguous(mx.ones(SIZE // 4, mx.int32)))
        for _ in range(REPEATS):
            started = time.perf_counter()
            if on_gpu():
                mx.eval(data.max())
            else:  # MLX would use one core
                list(pool.map(np.max, np.array_split(np.asarray(data), threads)))
            seconds.append(time.perf_counter() - started)
    return SIZE / min(seconds)
