"""Whatever proposes tokens, and the builder that makes one tree of their proposals."""
