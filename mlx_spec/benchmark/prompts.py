"""The built-in prompts, for when no file is given, and the text for a long context."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.generation.chat_template import user_turn

_SCRIPT = '''def read_scores(path):
    """Each line has a name and a score."""
    scores = {}
    with open(path) as file:
        for line in file:
            name, score = line.split(",")
            scores[name.strip()] = float(score)
    return scores


def best(scores, count=3):
    """The names with the highest scores."""
    ranked = sorted(scores, key=scores.get, reverse=True)
    return ranked[:count]
'''
_TEXTS = {
    "code": (
        "Write a Python function that groups a list of words by their first letter.",
        "Write a Python class for a bank account with deposit and withdraw methods.",
        "Write a function that returns the running total of a list of numbers.",
        "Write a Python function that checks whether the brackets in a string are balanced.",
    ),
    "maths": (
        "A baker makes 14 trays of 12 rolls and sells all but 23 of them. How many rolls does she sell?",
        "A tank holds 360 litres and drains 15 litres a minute. How much is left after a quarter of an hour?",
        "Tom saves 8 dollars a week, and his sister saves twice as much. How much have they saved after 6 weeks?",
    ),
    "chat": (
        "Explain to a child why the moon seems to change its shape.",
        "Write a short note to a neighbour, asking them to water my plants next week.",
        "What should I think about before I adopt a dog?",
    ),
    "edit": (f"Rename `best` to `winners` in this file, and return the whole file.\n\n```python\n{_SCRIPT}```",),
    "French": ("Explique en quelques phrases pourquoi les feuilles des arbres tombent en automne.",),
}

# The categories take turns, so that a run which is cut short has some of each.
BUILT_IN = [
    ChatPrompt(user_turn(text), category)
    for texts in zip_longest(*_TEXTS.values())
    for category, text in zip(_TEXTS, texts, strict=True)
    if text
]


def with_context(prompts: list[ChatPrompt], tokenizer: Any, tokens: int) -> list[ChatPrompt]:
    """Each prompt comes after a turn in which the user shows so many tokens of our own source code."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[1].glob("*/*.py")))
    ids = tokenizer.encode(source[: 12 * tokens], add_special_tokens=False)
    shown = tokenizer.decode((ids * (1 + tokens // len(ids)))[:tokens])
    turn = [*user_turn(f"Here is a project that I work on.\n\n{shown}"), {"role": "assistant", "content": "Noted."}]
    systems = ([m for m in prompt.messages[:1] if m["role"] == "system"] for prompt in prompts)
    return [p._replace(messages=[*s, *turn, *p.messages[len(s) :]]) for p, s in zip(prompts, systems, strict=True)]
