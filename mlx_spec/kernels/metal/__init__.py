"""The Metal backend: it launches the kernels in `metal/`, and autotunes them on the user's Mac.

Every kernel has a reference implementation in MLX's built-in operations. `dispatcher.py` calls a kernel where
`selection.py` has chosen it. `autotuner.py` does the checks and the races on which that choice rests.
"""
