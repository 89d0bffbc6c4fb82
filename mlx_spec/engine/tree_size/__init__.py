"""Chooses the size of each draft tree when `tree_size="auto"`."""
