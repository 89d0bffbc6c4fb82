"""Measures how fast the device that decodes can read memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.cpu.library import MAX_THREADS, usable_cores
from mlx_spec.kernels.select import on_gpu
from mlx_spec.kernels.stream import engine_stream

BUFFER_BYTES = 2**28  # This is far more than a processor's caches hold.
REPEATS = 8


def read_bandwidth() -> float:
    """Return the read bandwidth in bytes per second, from the fastest of several scans of a large buffer."""
    threads = 1 if on_gpu() else min(usable_cores(), MAX_THREADS)
    seconds = []
    with engine_stream(), ThreadPoolExecutor(threads) as pool:
        data = mx.contiguous(mx.ones(BUFFER_BYTES // mx.int32.size, mx.int32))
        mx.eval(data)
        for _ in range(REPEATS):
            started = time.perf_counter()
            if on_gpu():
                mx.eval(data.max())
            else:
                # MLX would use one core, so NumPy scans one slice on each thread.
                slices = np.array_split(np.asarray(data), threads)
                list(pool.map(np.max, slices))
            seconds.append(time.perf_counter() - started)
    return BUFFER_BYTES / min(seconds)
