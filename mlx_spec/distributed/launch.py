"""`load` for a process that `mlx.launch` has started as one of several ranks.

mlx-lm's own `sharded_load` is not used: it lets the tokenizer run the repository's code, whatever it is told.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.distributed.ranks import Leader, follow, shard
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.memory import set_memory_limits
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.drafter import DrafterOptions
from mlx_spec.loading.warm_up import warm_up
from mlx_spec.model import Model, open_model
from mlx_spec.zoo.targets import locate_target


def launched_group() -> Any:
    """None unless there are several ranks."""
    try:
        group = mx.distributed.init()
    except RuntimeError as error:
        raise MlxSpecError(f"Cannot reach the other ranks ({first_line(error)}). Check the hosts.") from error
    return group if group.size() > 1 else None


@contextmanager
def sharded(group: Any, name: str | None, **options: Any) -> Iterator[tuple[Model, Any]]:
    """Rank 0 enters with the model and its tokenizer. The others work for it until it leaves, and then exit."""
    trust, precise = options["trust_remote_code"], options["precise"]
    if group.rank():
        logging.getLogger("mlx_spec").setLevel(logging.ERROR)
    located = locate_target(name, options["revision"], options["bits"], trust, group.size())
    set_memory_limits()
    if options["adapter_path"] is not None:
        raise MlxSpecError("An adapter cannot be split over ranks. Fuse it into the model first, with mlx_lm.fuse.")
    model, config = open_model(
        located.name, located.folder, options["backend"], precise, partial(shard, group=group), trust_remote_code=trust
    )
    target: Any = model.target
    if not isinstance(target, Leader):
        follow(target, group)
        raise SystemExit
    try:
        tokenizer = read_tokenizer(located.folder, config, {"trust_remote_code": trust})
        choice = DrafterOptions(
            options["drafter"], options["weaver"], options["lookup"], precise, options["template_variables"]
        )
        model = choice.apply(model, tokenizer, located.cards)
        warm_up(model)
        yield model, tokenizer
    finally:
        if target.link.is_in_step:  # the others notice that this rank has gone in any case
            with suppress(MlxSpecError), engine_stream():
                target.link.send("stop")
