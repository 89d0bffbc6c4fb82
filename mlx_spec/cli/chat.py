"""`mlx-spec chat`."""

import sys
from contextlib import closing, suppress

from mlx_spec.cli import options
from mlx_spec.cli.terminal import describe, note, print_reply, raise_on_interrupt
from mlx_spec.errors import MlxSpecError

HELP = "/reset starts again, /quit or Ctrl-D leaves, and Ctrl-C stops a reply."


def chat(
    system_prompt: options.SystemPrompt = None,
    max_tokens: options.MaxTokens = 2048,
    model: options.Model = None,
    revision: options.Revision = None,
    bits: options.Bits = None,
    backend: options.Backend = "auto",
    precise: options.Precise = False,
    trust_remote_code: options.TrustRemoteCode = False,
    drafter: options.Drafter = "auto",
    weaver: options.Weaver = "auto",
    lookup: options.Lookup = True,
    tree_size: options.TreeSize = "auto",
    temp: options.Temp = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    seed: options.Seed = None,
) -> None:
    """Talk with a model."""
    flags = dict(locals())
    settings = options.reply_options(flags)
    loaded, tokenizer = options.load_model(flags)
    from mlx_spec.chat.conversation import Chat

    conversation = Chat(loaded, tokenizer, system_prompt)
    note(f"{describe(loaded)}. {HELP}")
    raise_on_interrupt()
    while (line := _read_line()) not in (None, "/quit", "q"):
        if line in ("/reset", "r"):
            conversation = Chat(loaded, tokenizer, system_prompt)
            note("The conversation starts again.")
        elif line in ("/help", "h"):
            note(HELP)
        elif line:
            try:
                with closing(conversation.stream(line, **settings)) as responses:
                    note(print_reply(responses).summary())
            except KeyboardInterrupt:
                note("\nStopped.")
            except MlxSpecError as error:
                note(f"Error: {error}", "red")


def _read_line() -> str | None:
    """None at the end of input. Ctrl-C drops the line being typed."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() editing and history
    try:
        return input(">> " if interactive else "").strip()
    except KeyboardInterrupt:
        note("")
        return "" if sys.stdin.isatty() else None
    except UnicodeDecodeError:
        note("Error: That line is not valid UTF-8. Type it again.", "red")
        return ""
    except EOFError:
        if interactive:
            print()
        return None
