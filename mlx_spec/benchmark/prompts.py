"""The built-in prompts, for when no file is given."""

from mlx_spec.chat.prompt_files import Prompt
from mlx_spec.chat.template import user_turn

_TEXTS = {
    "code": (
        "Write a Python function that groups a list of words by their first letter.",
        "Write a Python class for a bank account with deposit and withdraw methods.",
        "Write a function that returns the running total of a list of numbers.",
    ),
    "maths": (
        "A baker makes 14 trays of 12 rolls and sells all but 23 of them. How many rolls does she sell?",
        "A tank holds 360 litres and drains 15 litres a minute. How much is left after a quarter of an hour?",
    ),
    "chat": (
        "Explain to a child why the moon seems to change its shape.",
        "Write a short note to a neighbour, asking them to water my plants next week.",
    ),
}

BUILT_IN = [Prompt(user_turn(text), category) for category, texts in _TEXTS.items() for text in texts]
