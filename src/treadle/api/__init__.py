"""`Agent` and `Thread`, and the wiring that puts a thread together."""
