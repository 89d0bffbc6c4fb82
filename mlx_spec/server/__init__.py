"""The HTTP server behind `mlx-spec serve`. It speaks OpenAI's and Anthropic's protocols.

A request passes through these modules in turn. `guard` checks its headers, `app` routes it, and `handler` reads its
body. A module in `apis` translates the body to an `InferenceRequest`, from which `service` makes the engine's requests.
`worker` generates the tokens on a thread of its own, `reply` collects them, and the API's formatter writes them.
"""
