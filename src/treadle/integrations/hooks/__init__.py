"""The user's own commands and callables, run at fixed points of a turn."""
