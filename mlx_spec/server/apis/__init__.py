"""The APIs. Each has a `Body`, which translates a request, and a `Formatter`, which writes the replies."""
