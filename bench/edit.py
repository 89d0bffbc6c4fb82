"""Returning a 100-line file with a small edit, plain and drafted. Run: python -m bench.edit"""

from difflib import SequenceMatcher

from mlx_spec import load
from mlx_spec.benchmark.runners import OurArm
from mlx_spec.generation.chat_template import prompt_tokens, user_turn

FIELDS = ("name", "price", "weight", "colour", "stock", "supplier", "aisle", "rating", "code", "discount")
EDITS = (("LIMIT = 10", "LIMIT = 25"), ("EUR", "USD"))
HEAD = '''"""Keeps the stock of a small shop."""

import json

LIMIT = 10
CURRENCY = "EUR"


class Item:
    def __init__(self, fields):
        self.fields = dict(fields)
'''
TAIL = """

def load(path):
    with open(path) as file:
        return [Item(fields) for fields in json.load(file)]


def save(items, path):
    with open(path, "w") as file:
        json.dump([item.fields for item in items], file, indent=2)


def running_low(items):
    return [item for item in items if item.get_stock() < LIMIT]


def total_value(items):
    total = 0
    for item in items:
        total += item.get_price() * item.get_stock()
    return f"{total:.2f} {CURRENCY}"


def main():
    items = load("stock.json")
    for item in running_low(items):
        print("Order more of", item.get_name())
    print("The stock is worth", total_value(items))

"""
METHODS = """
    def get_{0}(self):
        return self.fields["{0}"]

    def set_{0}(self, {0}):
        self.fields["{0}"] = {0}
"""

if __name__ == "__main__":
    model, tokenizer = load("smollm2-360m")
    source = HEAD + "".join(METHODS.format(name) for name in FIELDS) + TAIL
    for old, new in EDITS:
        request = f"```python\n{source}```\nChange {old} to {new} in this file, and return the whole file."
        # Left to itself this small model describes the file, so its reply is begun for it.
        wanted = source.replace(old, new)
        opening = wanted.partition("\n\n\n")[0]
        prompt = prompt_tokens(tokenizer, user_turn(request)) + tokenizer.encode(f"```python\n{opening}")
        rest = tokenizer.encode(wanted.removeprefix(opening))
        plain, drafted = (OurArm("", model, tokenizer, size).run(prompt, len(rest)) for size in (1, "auto"))
        likeness = SequenceMatcher(None, rest, drafted.tokens, autojunk=False).ratio()
        print(f"{len(plain.tokens)} tokens, {likeness:.0%} like the file; same text: {plain.tokens == drafted.tokens}")
        print(f"  {len(plain.tokens) / plain.seconds:.1f} tok/s plain, {plain.seconds / drafted.seconds:.2f}x drafted")
