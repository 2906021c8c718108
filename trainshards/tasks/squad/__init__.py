"""Extractive question answering: from questions to windows, and from logits to scores."""
