"""Loads a target, gives it a drafter, and warms up its kernels."""
