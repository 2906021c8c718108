"""Conversations for Fengshen's knowledge-grounded dialog model."""
