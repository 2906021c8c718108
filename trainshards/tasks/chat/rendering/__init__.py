"""The second stage: the chat template turns a conversation into text, with its answers marked."""
