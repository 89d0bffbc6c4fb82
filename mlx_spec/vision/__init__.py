"""The image encoders, which turn an image into tokens and into the embeddings of those tokens."""
