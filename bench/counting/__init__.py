"""Runs generation on a simulated Metal GPU, for `bench.metal_counts`. It needs x86-64 Linux and g++."""
