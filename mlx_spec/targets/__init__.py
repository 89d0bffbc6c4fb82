"""Targets: the models whose text is generated. Each runs either as a native model or as a wrapped model."""
