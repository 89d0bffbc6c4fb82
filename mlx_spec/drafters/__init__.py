"""The drafters, each of which implements `engine.protocols.Drafter`, and the tree builder that they share."""
