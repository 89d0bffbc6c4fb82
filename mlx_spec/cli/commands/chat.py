"""The `mlx-spec chat` command, which loads a model and hands it to the chat's loop in `repl/`."""

from contextlib import ExitStack
from typing import Annotated

from typer import Exit, Option

from mlx_spec.cli.attachments import read_attachments
from mlx_spec.cli.flags.groups import expand_flag_groups
from mlx_spec.cli.flags.shared import (
    DrafterFlags,
    FilesFlag,
    GenerationFlags,
    ImagesFlag,
    MaxTokensFlag,
    ModelArgument,
    ModelFlags,
    SystemPromptFlag,
    TraceFlags,
    token_limit,
)
from mlx_spec.cli.output.terminal import import_spinner, note
from mlx_spec.distributed.environment import has_other_ranks, is_leader, is_under_launcher
from mlx_spec.prompting.chat_template import check_text


@expand_flag_groups
def chat(
    *,
    name: ModelArgument = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the latest conversation, with its model unless you name another.")
    ] = False,
    pick: Annotated[bool, Option("--pick", help="List the latest conversations, and ask which to resume.")] = False,
    files: FilesFlag = None,
    images: ImagesFlag = None,
    raw: Annotated[bool, Option("--raw", help="Show replies as they are written, and not as Markdown.")] = False,
    system_prompt: SystemPromptFlag = None,
    max_tokens: MaxTokensFlag = None,
    model_flags: ModelFlags,
    drafter_flags: DrafterFlags,
    generation_flags: GenerationFlags,
    trace_flags: TraceFlags,
) -> None:
    """Talk with a model."""
    model_flags = model_flags.with_name(name)
    attachments = dict(read_attachments(files, images))
    variables = generation_flags.template_variables()
    tokenizer_config = generation_flags.tokenizer_config()
    with import_spinner(model_flags.model):
        from mlx_spec.cli.loading import (
            describe_model,
            load_on_all_ranks,
            load_options,
            note_speed_hint,
            warn_if_thinking_is_fixed,
        )
        from mlx_spec.cli.repl.history import chat_to_resume, note_last_turn, with_last_model
        from mlx_spec.cli.repl.loop import run_repl
        from mlx_spec.cli.repl.settings import ChatSettings
        from mlx_spec.cli.repl.state import ChatState
        from mlx_spec.loading.user_config import keeps_history

    limit = token_limit(max_tokens)
    settings = ChatSettings(generation_flags.options(), variables, limit, trace_flags, renders_markdown=not raw)
    resumed, last_chat = chat_to_resume(asks=pick) if (resume or pick) and is_leader() else (None, None)
    if last_chat is not None and not has_other_ranks():  # The other ranks could not learn its model.
        model_flags = with_last_model(model_flags, last_chat)
    # `history = false` promises that nothing of a chat is kept, so only the flag overrides it.
    learn = generation_flags.learn if keeps_history() else bool(generation_flags.learn)
    options = load_options(model_flags, drafter_flags, variables, tokenizer_config, learn=learn)
    with ExitStack() as stack:
        # Only the state holds the model, so that /model can free it.
        state = ChatState(stack.enter_context(load_on_all_ranks(options)), options, settings)
        warn_if_thinking_is_fixed(generation_flags.think, state.model, state.tokenizer)
        for path, attachment in attachments.items():
            state.attach(path.name, attachment)
        leaving = " /bye leaves it." if is_under_launcher() else ""  # Ctrl-D would not arrive.
        note(f"{describe_model(state.model)}. /help lists the commands.{leaving}")
        note_speed_hint(state.model, options)
        if last_chat is not None:
            state.chat.messages = last_chat["messages"]
            state.chat.tools = last_chat["tools"]
            note(f"Resumed a conversation of {len(state.chat.messages)} messages.")
            note_last_turn(state.chat.messages)
        if system_prompt:
            state.set_system_prompt(check_text(system_prompt))
        status = run_repl(state, resumed)
    raise Exit(status)
