"""The names that data sets give the parts of a conversation. In each group, the first one wins."""

# Fields of a record.
MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue")
PROMPT = ("prompt", "instruction", "question", "query", "problem", "human", "user", "input")
CONTEXT = ("input", "context")
COMPLETION = ("completion", "output", "response", "assistant")
REFERENCE = ("solution", "answer")  # a completion after a text, and for RL after messages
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

# A cell of a CSV file holds a list or an object in these, and may hold messages in the others.
WITH_LISTS = (*MESSAGES, *MEDIA, *TOOLS, "tool_calls", "history", "reward_model")
WITH_TURNS = (*PROMPT, *COMPLETION, *CHOSEN, *REJECTED)

OF_A_RECORD = tuple(
    dict.fromkeys(
        (
            *(*WITH_LISTS, *WITH_TURNS, *CONTEXT, *REFERENCE, *GROUND_TRUTH),
            *(*SYSTEM, *LABEL, *REASONING, *CALLS),
        )
    )
)
OF_A_MESSAGE = (
    *("role", "content", "from", "value", "name", "tool_call_id"),
    *(*TOOLS, *REASONING, *CALLS, *IS_TRAINED, IS_MASKED),
)
OF_A_PART = ("type", "text", "value")
