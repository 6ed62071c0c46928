"""Runs an open model on this machine, with llama.cpp. Only the engine's process imports the `local` extra."""
