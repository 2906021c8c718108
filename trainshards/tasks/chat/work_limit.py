"""How much work a chat template may do. budget.py counts it, and needs Jinja for that."""

MOST_STEPS, STEP_CHARACTERS = 1_000_000, 128
LIMIT = (
    f"the limit of {MOST_STEPS:,} steps for one conversation, where a step is a turn of a loop, a "
    f"call of a macro, or {STEP_CHARACTERS} characters of text"
)


class TooMuchWorkError(Exception):
    """A rendering has used up its steps."""
