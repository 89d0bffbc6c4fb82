"""Prints prompts that ask for a 100-line file back with a small edit. Run: python -m bench.edit_prompts > edit.jsonl"""

import json

FIELDS = ("name", "price", "weight", "colour", "stock", "supplier", "aisle", "rating", "code", "discount")
EDITS = ("Change the value of LIMIT to 25", "Rename the class Item to Product", "Change the currency from EUR to USD")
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
    source = HEAD + "".join(METHODS.format(name) for name in FIELDS) + TAIL
    for edit in EDITS:
        prompt = f"```python\n{source}```\n{edit} in this file. Return the whole file, with nothing left out."
        print(json.dumps({"category": "edit", "prompt": prompt}))
