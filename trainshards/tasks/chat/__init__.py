"""Conversations to ids and labels, through the model's own chat template."""
