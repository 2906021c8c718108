"""The names that data sets give to the parts of a conversation.

Each group lists the names for one thing. If a record has several of them, the first is used.
"""

# Fields of a record.
MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue")
PROMPT = ("prompt", "instruction", "question", "query", "problem", "human", "user", "input")
CONTEXT = ("input", "context")
COMPLETION = ("completion", "output", "response", "assistant")
REFERENCE = ("solution", "answer")  # the answer to a text prompt, or RL's reference after messages
GROUND_TRUTH = ("ground_truth", "reward_model")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
SYSTEM = ("system", "system_prompt", "system_message")
IS_BAD = "is_bad"
LABEL = ("kto_tag", "label", IS_BAD)
MEDIA = ("images", "image", "videos", "video", "audios", "audio")

# Fields of a record or a message.
TOOLS = ("tools", "functions")
REASONING = ("reasoning_content", "thinking", "reasoning")
CALLS = ("tool_calls", "function_call", "function_calls")

# Fields of a message.
IS_TRAINED = (
    *("weight", "loss", "loss_weight", "loss_scale", "step_loss_mask"),
    *("train", "training", "trainable"),
)
IS_MASKED = "masked"

# In CSV, the cells of WITH_LISTS hold lists or objects. Those of WITH_TURNS may hold messages.
WITH_LISTS = (*MESSAGES, *MEDIA, *TOOLS, "tool_calls", "history", "reward_model")
WITH_TURNS = (*PROMPT, *COMPLETION, *CHOSEN, *REJECTED)

# All the names that `map_fields` can give to a field, at each level.
_OTHERS = (*CONTEXT, *REFERENCE, *GROUND_TRUTH, *SYSTEM, *LABEL, *REASONING, *CALLS)
OF_A_RECORD = tuple(dict.fromkeys((*WITH_LISTS, *WITH_TURNS, *_OTHERS)))
OF_A_MESSAGE = (
    *("role", "content", "from", "value", "name", "tool_call_id"),
    *(*TOOLS, *REASONING, *CALLS, *IS_TRAINED, IS_MASKED),
)
OF_A_PART = ("type", "text", "value")
