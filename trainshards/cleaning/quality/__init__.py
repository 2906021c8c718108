"""The published rules of quality, and the step that applies them where they hold."""
