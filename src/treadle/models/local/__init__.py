"""Runs an open model on this machine, with llama.cpp. Only the engine's process imports the `local` extra."""

NAME = "local"
DEFAULT_MODEL = "smollm3"
WINDOW = 8_192
