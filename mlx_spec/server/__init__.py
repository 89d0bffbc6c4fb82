"""The HTTP server behind `mlx-spec serve`. It speaks OpenAI's protocol.

A completion passes through these modules in turn: `guard` checks its headers, `app` routes it, `completions` reads its
body, `service` and `schemas` turn the body into the engine's `Request`, `worker` generates the tokens on a thread of
its own, and `formatter` writes them in OpenAI's format.
"""
