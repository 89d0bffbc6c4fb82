"""Trains a DFlash drafter and a Weaver on the target's own replies."""
