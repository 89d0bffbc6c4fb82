"""Chooses what the target is asked: the user's prompts, prompts that it writes itself, and follow-ups on its replies.

A resumed run must arrive at the same tasks. So the tasks' names, the order of the phrases below and the order of the
random draws are all part of the format of a run's folder.
"""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.generation.chat_template import Message

HELD_OUT_PROMPTS = 32  # the most of the user's prompts that are held out, and also the most of the target's own
# About this many prompts are needed to learn a domain. If the user gives fewer, variations of them are added.
DOMAIN_PROMPTS = 512
MAX_DOMAIN_SHARE = 0.75  # No variations are added once they and the user's prompts are this share of a run.
MAX_OPENER_CHARACTERS = 120  # of a user's prompt start a variation
MAX_PASSAGE_CHARACTERS = 700  # of a reply are quoted in a follow-up

# An opener is the first words of a prompt, which the target then completes. Without openers it would write few requests
# for code, where drafting gains the most.
CODE_OPENERS = (
    "Write a Python function that",
    "Write a function to",
    "Write a python function to",
    "Write a function to find",
    "Write a function to check",
    "Write a documented Python function that takes",
    "Implement",
    "Write a program",
)
OTHER_OPENERS = (
    "",
    "Explain",
    "Describe",
    "What",
    "What are the",
    "How",
    "Why",
    "Compare",
    "Discuss",
    "Suggest",
    "Can you",
    "Write a",
    "Write a short story about",
    "Write an email to",
    "Draft a",
    "Imagine you are",
    "Act as a",
    "I need advice on",
    "Solve",
    "If a",
    "Find the value of",
)
CODE_SHARE = 0.45  # of the prompts that the target writes
CODE_FOLLOW_UP_SHARE = 0.6
OTHER_FOLLOW_UP_SHARE = 0.2

# A follow-up quotes a passage of an earlier reply after one of these. It teaches a drafter to copy from the prompt.
COMPLETE_CODE = ("Complete this Python function.", "Finish the following code:", "Write the body of this function.")
EDIT_CODE = (
    "Add comments to this code.",
    "Add type hints to this code.",
    "Explain this code.",
    "Write tests for this.",
)
REWORK_TEXT = (
    "Summarise this text.",
    "Rewrite this in a formal tone.",
    "Correct any mistakes in this text.",
    "List the key points of this passage.",
    "Extract the main facts from this text as JSON.",
)
HEADER_ONLY_SHARE = 0.8  # of the follow-ups on a documented function show only its signature and docstring


class Task(NamedTuple):
    """One prompt for the target to answer."""

    name: str  # It names the reply's file, and seeds everything that is random about the task.
    messages: list[Message] | None = None  # the prompt, if the user gave it
    opener: str = ""  # Otherwise the target writes a prompt that starts with this.
    has_follow_up: bool = False  # whether a second prompt asks about a passage of the reply

    @property
    def reply_count(self) -> int:
        return 2 if self.has_follow_up else 1


def follow_up_name(name: str) -> str:
    return f"{name}-next"


def reply_count(tasks: Sequence[Task]) -> int:
    """Return the number of replies that these tasks give, with their follow-ups."""
    return sum(task.reply_count for task in tasks)


def split_into_shards(tasks: Sequence[Task], shards: int) -> list[list[Task]]:
    """Deal the tasks out to shards whose numbers of replies differ by two at most.

    No shard is empty: if there are more shards than tasks, some tasks are used again.
    """
    ordered = sorted(tasks, key=lambda task: task.has_follow_up)
    return [ordered[shard % len(ordered) :: shards] for shard in range(shards)]


class PromptSet:
    """The tasks of a run, which follow from the user's prompts and the seed."""

    def __init__(self, prompts: Sequence[ChatPrompt], seed: int) -> None:
        self._seed = seed
        distinct = {repr(prompt.messages): prompt.messages for prompt in prompts}
        given = [Task(f"given-{number}", messages) for number, messages in enumerate(distinct.values())]
        random.Random(seed).shuffle(given)
        # One prompt in eight is held out. The rounding holds out one of two prompts, but never the only prompt.
        held_out_count = min(HELD_OUT_PROMPTS, (len(given) + 6) // 8)
        self._given_held_out = given[:held_out_count]
        self._given_training = given[held_out_count:]

    def held_out(self, replies: float) -> list[Task]:
        """Return the tasks that are never trained on. A run of only a few `replies` gets fewer of them."""
        max_written = max(HELD_OUT_PROMPTS // 4, HELD_OUT_PROMPTS - len(self._given_held_out))
        written = int(min(max_written, 1 + replies / 8))
        return self._given_held_out + _take(self._written_tasks("held"), written)

    def training(self, replies: int) -> list[Task]:
        """Return tasks that give exactly this many replies, in a random order."""
        tasks = self._given_training[:replies]
        if tasks:
            domain_replies = min(DOMAIN_PROMPTS, int(MAX_DOMAIN_SHARE * replies))
            tasks += _take(self._variations(), domain_replies - len(tasks))
        tasks += _take(self._written_tasks("own"), replies - len(tasks))
        random.Random(self._seed).shuffle(tasks)
        return tasks

    def _written_tasks(self, name_prefix: str) -> Iterator[Task]:
        """Yield an endless series of tasks whose prompts the target writes."""
        for number in count():
            name = f"{name_prefix}-{number}"
            rng = random.Random(f"{self._seed}:{name}")
            if rng.random() < CODE_SHARE:
                follow_up_share = CODE_FOLLOW_UP_SHARE
                openers: Sequence[str] = CODE_OPENERS
            else:
                follow_up_share = OTHER_FOLLOW_UP_SHARE
                openers = OTHER_OPENERS
            has_follow_up = rng.random() < follow_up_share
            yield Task(name, opener=rng.choice(openers), has_follow_up=has_follow_up)

    def _variations(self) -> Iterator[Task]:
        """Yield an endless series of tasks that start like a user's prompt, and so keep its language and its kind."""
        for number in count():
            messages = self._given_training[number % len(self._given_training)].messages
            assert messages is not None
            text = messages[-1]["content"]
            opener = text[: min(len(text) // 2, MAX_OPENER_CHARACTERS)]
            whole_words = opener.rpartition(" ")[0]
            if whole_words:
                opener = whole_words
            yield Task(f"like-{number}", opener=opener)


def _take(tasks: Iterator[Task], replies: int) -> list[Task]:
    """Return the first tasks that give this many replies. The last loses its follow-up if that is one too many."""
    taken = []
    while replies > 0:
        task = next(tasks)
        if replies == 1:
            task = task._replace(has_follow_up=False)
        taken.append(task)
        replies -= task.reply_count
    return taken


def follow_up(reply: str, rng: random.Random) -> str:
    """Return a prompt that asks for some work on a passage of `reply`: its first code block, or else its start."""
    code_block = re.search(r"```(\w*)\n(.+?)```", reply, re.DOTALL)
    if code_block is None:
        return f"{rng.choice(REWORK_TEXT)}\n\n{reply[:MAX_PASSAGE_CHARACTERS].strip()}"
    language, code = code_block.groups()

    header = re.match(r'.*?def [^\n]*\n\s*""".+?"""\n', code, re.DOTALL)  # up to the end of the first docstring
    if header is not None and rng.random() < HEADER_ONLY_SHARE:
        return f"{rng.choice(COMPLETE_CODE)}\n```{language}\n{header.group()[:MAX_PASSAGE_CHARACTERS]}```"

    instruction = rng.choice(COMPLETE_CODE + EDIT_CODE)
    lines = code[:MAX_PASSAGE_CHARACTERS].splitlines(keepends=True)
    if instruction in COMPLETE_CODE:
        lines = lines[: max(1, len(lines) // 2)]
    passage = "".join(lines).rstrip()
    return f"{instruction}\n```{language}\n{passage}\n```"
