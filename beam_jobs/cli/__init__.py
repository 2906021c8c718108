"""The command line: flags, messages, progress, the summary and reports."""
