"""The Metal sources, which `mlx_spec/kernels/metal/` compiles and launches.

A kernel's file has helper functions, then a comment line that names its inputs and outputs, and then its body.
Names in capitals that a file does not define are template parameters, and `T` is the dtype of the activations.
"""
