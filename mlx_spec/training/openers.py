"""The first words of the prompts that the target writes for itself.

Left alone, a model writes few requests for code or arithmetic, where drafting gains the most, and it returns to the
same few subjects. So each prompt starts with an opener of a chosen kind, in which a `{name}` is filled from `WORDS`.
"""

import random
import re
from typing import NamedTuple


class PromptKind(NamedTuple):
    """One kind of request."""

    share: float  # of the prompts that the target writes
    follow_up_share: float  # of those get a second prompt, which quotes the reply
    endings: tuple[str, ...]  # The target stops writing the prompt at any of these.
    openers: tuple[str, ...]


KINDS = {
    "Python function": PromptKind(
        share=0.28,
        follow_up_share=0.55,
        endings=(". ", "\n"),
        openers=(
            "Write a Python function that",
            "Write a function to",
            "Write a python function to {operation}",
            "Write a function to {operation} the",
            "Write a function that takes a {structure} and",
            "Write a function to check whether a {structure}",
            "Write a documented Python function that takes a {structure}",
            "Write a Python function with a docstring and examples to {operation}",
            "Implement a function, with type hints and a docstring, that",
        ),
    ),
    "other code": PromptKind(
        share=0.1,
        follow_up_share=0.3,
        endings=(". ", "?", "\n"),
        openers=(
            "Implement",
            "Write a program",
            "In {language}, write a function to {operation}",
            "Show me {language} code that",
            "Show me how to {operation} a {structure} in {language}",
            "Write a class in {language} that models a",
            "I need a shell command that",
            "I need an SQL query that",
            "Write a small web page that",
        ),
    ),
    "word problem": PromptKind(
        share=0.2,
        follow_up_share=0,
        endings=("?",),
        openers=(
            "{person} has {number} {goods}.",
            "{person} buys {number} {goods} for ${number} each",
            "{person} and {person} share {number} {goods}",
            "{person} earns ${number} per",
            "{person} has {number} more {goods} than {person}",
            "Every day, {person} spends {number} minutes",
            "A {place} has {number} {goods}.",
            "A {place} sold {number} {goods} on Monday and",
            "Solve this step by step. {person}",
            "Here is a math problem: {person}",
        ),
    ),
    "maths": PromptKind(
        share=0.04,
        follow_up_share=0,
        endings=("?", "\n"),
        openers=(
            "Solve",
            "Solve the equation {number}x",
            "Work out {number}",
            "Find the area of",
            "How likely is it that",
            "Show that",
            "If {number} percent of",
        ),
    ),
    "general": PromptKind(
        share=0.34,
        follow_up_share=0.2,
        endings=("?", "\n"),
        openers=(
            "",
            "Explain",
            "Describe",
            "What",
            "What are the",
            "How",
            "Why",
            "Compare",
            "Can you",
            "I need advice on",
            "I am studying {subject}. What",
            "I have a question about {subject}: why",
            "Explain the role of {subject} in",
            "How does {subject} affect",
            "Give me {count} ideas for",
            "Write a {text} about",
            "Write a {text} on {subject}",
            "Write an email to",
            "Imagine you are",
            "Act as a",
            'Make this sentence clearer: "',
        ),
    ),
    "structured": PromptKind(
        share=0.04,
        follow_up_share=0.2,
        endings=(". ", "\n"),
        openers=(
            "Describe a {place} as JSON, with",
            "List {count} {goods} as JSON objects with",
            "Reply with JSON only:",
            "Write a config file in YAML for",
            "Put into a table the",
        ),
    ),
}

WORDS = {
    "operation": "add, calculate, check, convert, count, extract, filter, find, flatten, generate, group, merge, "
    "multiply, parse, remove, replace, reverse, rotate, search, sort, split, sum, swap, validate",
    "structure": "binary tree, date, dictionary, file, graph, linked list, list, list of integers, list of strings, "
    "list of tuples, matrix, nested list, number, positive integer, sentence, set, string, tuple, word",
    "language": "C, C++, C#, Go, Java, JavaScript, Python, Python, Ruby, Rust, Swift, TypeScript",
    "person": "Aisha, Ben, Carla, David, Emma, Frank, Grace, Hannah, Ivan, James, Kate, Leo, Maria, Nina, Omar, Paul, "
    "Rosa, Sam, Tom, Wendy",
    "goods": "apples, balloons, books, bottles, boxes, cakes, cards, chairs, coins, cookies, eggs, flowers, marbles, "
    "oranges, pencils, pizzas, shirts, stamps, tickets, toys",
    "place": "bakery, cafe, cinema, factory, farm, hotel, library, market, museum, restaurant, school, shop",
    "subject": "ancient history, architecture, art, astronomy, biology, chemistry, climate, computer networks, "
    "cooking, economics, education, exercise, film, gardening, geography, language, law, literature, machine learning, "
    "marketing, medicine, money, music, nutrition, philosophy, physics, politics, psychology, statistics, travel",
    "text": "blog post, dialogue, letter, news report, paragraph, poem, review, short essay, short story, speech",
    "count": "three, four, five, six, ten",
}


def draw_opener(kind: PromptKind, rng: random.Random) -> str:
    """Return one of the kind's openers, with its names filled in."""

    def fill(name: re.Match[str]) -> str:
        if name[1] == "number":
            return str(rng.randint(2, rng.choice([10, 30, 200])))
        return rng.choice(WORDS[name[1]].split(", "))

    return re.sub(r"\{(\w+)\}", fill, rng.choice(kind.openers))
