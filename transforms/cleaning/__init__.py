"""The transforms that drop records and say why."""
