"""The Metal sources. Each has helpers, then a line that names its inputs and outputs, then its body."""
