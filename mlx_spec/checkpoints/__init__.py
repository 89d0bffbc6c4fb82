"""Reads checkpoints from disk. Each published drafter layout has a reader, and all return the same config and weights.

A drafter that is read wrongly raises no error later and changes no text, because the target verifies every token. It
only makes generation slow. So the readers are strict: every tensor must be used, and every shape must fit.
"""
