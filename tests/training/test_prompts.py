import random

from hypothesis import given
from hypothesis import strategies as st

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.generation.chat_template import user_turn
from mlx_spec.training.prompts import PromptSet, follow_up, reply_count, split_into_shards


@given(st.lists(st.integers(0, 90), max_size=120), st.integers(2, 300), st.integers(1, 9), st.integers(0, 5))
def test_a_run_has_its_number_of_replies_and_none_that_is_held_out(numbers, replies, shards, seed):
    prompt_set = PromptSet([ChatPrompt(user_turn(f"Wie viel ist {n} mal sieben?"), "") for n in numbers], seed)
    held_out = prompt_set.held_out(replies)
    tasks = prompt_set.training(replies)
    assert reply_count(tasks) == replies
    assert held_out
    assert len({task.name for task in held_out + tasks}) == len(held_out + tasks)
    assert not any(task.messages and task.messages == other.messages for task in held_out for other in tasks)
    assert all(task.opener.startswith("Wie viel") for task in tasks if task.name.startswith("like"))
    if len(set(numbers)) <= replies:
        assert sum(task.messages is not None for task in held_out + tasks) == len(set(numbers))
    sizes = [reply_count(shard) for shard in split_into_shards(tasks, shards)]
    assert 0 < min(sizes) <= max(sizes) <= replies / shards + 2


def test_a_follow_up_shows_a_function_without_its_body():
    reply = 'Here:\n```python\ndef double(x):\n    """Twice x."""\n    return 2 * x\n```\nDone.'
    assert follow_up(reply, random.Random(1)).endswith('\n```python\ndef double(x):\n    """Twice x."""\n```')
    assert follow_up("Just prose.", random.Random(1)).endswith("\n\nJust prose.")
