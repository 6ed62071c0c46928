"""A thread's past: its points and diffs, and the way back to them."""
