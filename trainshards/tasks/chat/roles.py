"""Who speaks in a conversation, by the names that data sets give them."""

from trainshards.core.errors import BadRecordError

MAX_MESSAGES = 30_000

USER, ASSISTANT, SYSTEM, TOOL, CALL = "user", "assistant", "system", "tool", "call"
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), USER),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), ASSISTANT
    ),
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), TOOL),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), TOOL),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
}


def is_role(name: str) -> bool:
    """Whether `role_named` knows the name."""
    return name.strip().lower() in _ROLES


def role_named(name: str) -> str:
    """Raises BadRecordError for a name that is not known."""
    if (name := name.strip().lower()) not in _ROLES:
        raise BadRecordError(
            f"the role {name[:40]!r} is unknown; rename it to user, assistant, system or tool"
        )
    return _ROLES[name]


def require_few_enough(messages: int) -> None:
    """Raises BadRecordError above MAX_MESSAGES."""
    if messages > MAX_MESSAGES:
        raise BadRecordError(f"the chat has over {MAX_MESSAGES:,} messages; cut it into several")
