"""The Metal backend: it launches the kernels in `metal/`, and autotunes them on the user's Mac.

Every kernel has a reference implementation in MLX's built-in operations. `autotuner.py` compares the two at each
shape that a model uses, and `dispatcher.py` then calls the kernel only where it was correct and faster.
"""
