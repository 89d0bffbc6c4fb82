"""Wrapped models: any other architecture, run through mlx-lm's own layers with our caches, positions and matmul.

`detect` chooses how a model runs, `hooks` intercepts its modules, `cache_views` replaces its caches, and `target`
runs a pass. A model that fails the self-tests runs through `fallback`, without speculation.
"""
