"""The two-pass sink, without Beam: stage chunks, lay out shards, write them, publish.

Every step can run twice without harm. docs/architecture.md tells how they fit together.
"""
