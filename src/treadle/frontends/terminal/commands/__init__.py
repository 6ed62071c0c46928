"""The commands. Each is a plain blocking function of the context and of the words typed after its name."""
