"""The fields that the three chat routes share: the chat template's variables, and all that steers the reasoning."""

from typing import Annotated, Literal

from pydantic import Field

from mlx_spec.formats.messages import role_name
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.thinking import SWITCHES, requested_thinking
from mlx_spec.server.apis.base import Body, Effort, JsonObject, Schema

Budget = Annotated[int, Field(ge=-1)]  # -1 means no limit.
Verbosity = Literal["low", "medium", "high"]

VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give thorough and detailed answers."}
THINKING_TYPES = {"enabled": True, "disabled": False, "between_tools": False}  # Any other leaves it to the server.


class ReasoningSettings(Schema):
    effort: Effort | None = None
    context: str = "auto"
    # These are OpenRouter's.
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool = False


class ThinkingSettings(Schema):
    """Anthropic's form, which DeepSeek, GLM and Kimi have taken up."""

    type: str = ""
    budget_tokens: Budget | None = None
    display: str = ""


class ConversationBody(Body):
    chat_template_kwargs: JsonObject = {}
    add_special_tokens: Literal[False] = False  # This is vLLM's. Only the template writes them.
    reasoning_effort: Effort | None = None
    reasoning: ReasoningSettings = ReasoningSettings()
    thinking: ThinkingSettings = ThinkingSettings()
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking_token_budget: Budget | None = None

    def template_options(self, level: str | None = None) -> JsonObject:
        """Return the library's keywords for these fields. `level` is an effort that does not switch thinking on."""
        effort = self.reasoning_effort or self.reasoning.effort or (self.think if isinstance(self.think, str) else None)
        budgets = (self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        given = self.chat_template_kwargs
        variables = {name: value for name, value in given.items() if value is not None or name not in SWITCHES}
        # The variables override a switch, and a switch overrides an effort. Any effort but "none" turns thinking on.
        switches = [self.enable_thinking, self.think, self.reasoning.enabled, THINKING_TYPES.get(self.thinking.type)]
        if effort is not None or self.reasoning.max_tokens:
            switches.append(effort != "none")
        if effort != "none" and requested_thinking(variables) is not None:
            switches = []
        return {
            "chat_template_args": variables,
            "reasoning_effort": effort or level,
            "enable_thinking": next((switch for switch in switches if isinstance(switch, bool)), None),
            "thinking_budget": next((budget for budget in budgets if budget not in (None, -1)), None),
        }

    def with_kept_reasoning(self, messages: list[Message]) -> list[Message]:
        return without_old_reasoning(messages, 1) if self.reasoning.context == "current_turn" else messages


def without_old_reasoning(messages: list[Message], kept_turns: int) -> list[Message]:
    """Return the messages with the reasoning of only the last turns. A turn starts with a user's message."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first = starts[-kept_turns] if kept_turns <= len(starts) else 0
    return [{**message, "reasoning_content": None} for message in messages[:first]] + messages[first:]


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    """Return the messages with an instruction after the system text. No chat template has a variable for this."""
    if verbosity not in VERBOSITY_INSTRUCTIONS:
        return messages
    end = next((index for index, message in enumerate(messages) if role_name(message["role"]) != "system"), 0)
    return [*messages[:end], {"role": "system", "content": VERBOSITY_INSTRUCTIONS[verbosity]}, *messages[end:]]
