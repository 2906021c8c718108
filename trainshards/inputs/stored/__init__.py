"""Data sets that are rows already: our outputs, and other tools' files, told by content."""
