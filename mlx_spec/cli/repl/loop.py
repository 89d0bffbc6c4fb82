"""The chat's loop, which reads messages and slash commands."""

from contextlib import closing

from mlx_spec.cli.repl.commands import Commands, parse_command
from mlx_spec.cli.repl.last_chat import Autosave
from mlx_spec.cli.repl.line_editor import holding_keys, line_reader
from mlx_spec.cli.repl.replies import Replies
from mlx_spec.cli.repl.state import ChatState, ModelLost
from mlx_spec.cli.terminal import note, raise_on_interrupt
from mlx_spec.distributed.ranks import RankLost
from mlx_spec.errors import MlxSpecError, reporting_os_errors


def run_repl(state: ChatState) -> None:
    """Answer messages and commands until the user quits or the input ends."""
    raise_on_interrupt()
    autosave = Autosave(state)
    with closing(Replies(state)) as replies:
        commands = Commands(state, replies)
        read_line = line_reader(commands.names)
        while True:
            with replies.tuning_meanwhile():
                typed = read_line()
            if typed is None:
                return
            try:
                with holding_keys(), reporting_os_errors():
                    _handle(typed.strip(), commands, replies)
            except (RankLost, ModelLost):  # The chat can go on after any other error, but not without its model.
                raise
            except MlxSpecError as error:
                note(f"Error: {error}", "red")
            except KeyboardInterrupt:
                note("Stopped.")
            finally:
                autosave.update()
            if commands.has_quit:
                return


def _handle(line: str, commands: Commands, replies: Replies) -> None:
    command = parse_command(line)
    if command is not None:
        commands.run(*command)
    elif line:
        replies.send(line)
