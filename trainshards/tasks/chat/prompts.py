"""The columns of prompts for RL that trainers read."""

from trainshards.tasks.chat.kinds import ANSWER, PROMPT_LENGTH

__all__ = ["ANSWER", "PROMPT_LENGTH"]
