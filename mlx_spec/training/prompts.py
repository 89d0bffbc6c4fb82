"""What the target is asked: the user's prompts, prompts that it writes, and tasks on its own earlier replies."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.generation.chat_template import Message

HELD_OUT = 32  # prompts that the target writes, and at most as many of the user's
DOMAIN = 512  # prompts from which a domain can be learnt. Variations make up the user's to this number.
DOMAIN_SHARE = 0.75  # of a run, at most, for which variations are written
PASSAGE_LENGTH = 700  # characters

# The target goes on from these. Left to itself it writes few requests for code, where drafting gains most.
CODE_OPENERS = (
    *("Write a Python function that", "Write a function to", "Write a python function to", "Write a function to find"),
    *("Write a function to check", "Write a documented Python function that takes", "Implement", "Write a program"),
)
OTHER_OPENERS = (
    *("", "Explain", "Describe", "What", "What are the", "How", "Why", "Compare", "Discuss", "Suggest", "Can you"),
    *("Write a", "Write a short story about", "Write an email to", "Draft a", "Imagine you are", "Act as a"),
    *("I need advice on", "Solve", "If a", "Find the value of"),
)
CODE_SHARE, CODE_FOLLOW_UPS, OTHER_FOLLOW_UPS = 0.45, 0.6, 0.2
# These teach a drafter to copy from the prompt.
COMPLETING = ("Complete this Python function.", "Finish the following code:", "Write the body of this function.")
EDITING = ("Add comments to this code.", "Add type hints to this code.", "Explain this code.", "Write tests for this.")
REWORKING = (
    *("Summarise this text.", "Rewrite this in a formal tone.", "Correct any mistakes in this text."),
    *("List the key points of this passage.", "Extract the main facts from this text as JSON."),
)


class Task(NamedTuple):
    name: str  # of the reply's file. It seeds all that is random about the task.
    messages: list[Message] | None = None  # if the user gave them
    opener: str = ""  # or else how the prompt starts that the target writes
    followed: bool = False  # by a second task, on a passage of the reply


def follow_up_name(name: str) -> str:
    return f"{name}-next"


def reply_count(tasks: Sequence[Task]) -> int:
    return sum(1 + task.followed for task in tasks)


def split_into_lots(tasks: Sequence[Task], lots: int) -> list[list[Task]]:
    """Their numbers of replies differ by two at most, and none is empty."""
    ordered = sorted(tasks, key=lambda task: task.followed)
    return [ordered[lot % len(ordered) :: lots] for lot in range(lots)]


class PromptSet:
    def __init__(self, prompts: Sequence[ChatPrompt], seed: int) -> None:
        self._seed = seed
        distinct = {repr(prompt.messages): prompt.messages for prompt in prompts}
        given = [Task(f"given-{number}", messages) for number, messages in enumerate(distinct.values())]
        random.Random(seed).shuffle(given)
        held = min(HELD_OUT, (len(given) + 6) // 8)
        self._held, self._given = given[:held], given[held:]

    def held_out(self, replies: float) -> list[Task]:
        """Tasks that are never trained on, in proportion to a run of so many replies."""
        written = max(HELD_OUT // 4, HELD_OUT - len(self._held))
        return self._held + _take(self._written("held"), int(min(written, 1 + replies / 8)))

    def training(self, replies: int) -> list[Task]:
        """Tasks for so many replies, in a random order."""
        tasks = self._given[:replies]
        if tasks:
            tasks += _take(self._variations(), min(DOMAIN, int(DOMAIN_SHARE * replies)) - len(tasks))
        tasks += _take(self._written("own"), replies - len(tasks))
        random.Random(self._seed).shuffle(tasks)
        return tasks

    def _written(self, prefix: str) -> Iterator[Task]:
        for name in (f"{prefix}-{number}" for number in count()):
            rng = random.Random(f"{self._seed}:{name}")
            is_code = rng.random() < CODE_SHARE
            followed = rng.random() < (CODE_FOLLOW_UPS if is_code else OTHER_FOLLOW_UPS)
            yield Task(name, opener=rng.choice(CODE_OPENERS if is_code else OTHER_OPENERS), followed=followed)

    def _variations(self) -> Iterator[Task]:
        """Each starts as one of the user's prompts does, and so keeps its language and kind."""
        for number in count():
            text = (self._given[number % len(self._given)].messages or [])[-1]["content"]
            start = text[: min(len(text) // 2, 120)]
            yield Task(f"like-{number}", opener=start.rpartition(" ")[0] or start)


def _take(tasks: Iterator[Task], replies: int) -> list[Task]:
    taken = []
    while replies > 0:
        task = next(tasks)
        taken.append(task._replace(followed=task.followed and replies > 1))
        replies -= 1 + task.followed
    return taken


def follow_up(reply: str, rng: random.Random) -> str:
    """A request to work on a passage of `reply`."""
    block = re.search(r"```(\w*)\n(.+?)```", reply, re.DOTALL)
    if block is None:
        return f"{rng.choice(REWORKING)}\n\n{reply[:PASSAGE_LENGTH].strip()}"
    language, code = block.groups()
    header = re.match(r'.*?def [^\n]*\n\s*""".+?"""\n', code, re.DOTALL)
    if header is not None and rng.random() < 0.8:
        return f"{rng.choice(COMPLETING)}\n```{language}\n{header.group()[:PASSAGE_LENGTH]}```"
    instruction = rng.choice(COMPLETING + EDITING)
    lines = code[:PASSAGE_LENGTH].splitlines(keepends=True)
    shown = lines[: max(1, len(lines) // 2)] if instruction in COMPLETING else lines
    return f"{instruction}\n```{language}\n{''.join(shown).rstrip()}\n```"
