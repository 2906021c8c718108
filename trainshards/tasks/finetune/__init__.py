"""Context and completion pairs for LoRA's GPT-2 trainer."""
