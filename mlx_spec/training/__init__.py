"""Trains a pair (a DFlash drafter and a Weaver) on the target's own replies. `pipeline.py` is the place to start."""
