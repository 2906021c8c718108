"""A tokenizer is resolved once and saved. Whatever encodes loads the saved file."""
