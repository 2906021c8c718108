"""The last release's documented programs run on today's code, and its outputs open whole."""
