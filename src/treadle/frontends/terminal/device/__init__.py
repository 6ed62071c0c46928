"""The terminal itself: its modes, its keys, and the bytes that draw on it. Nothing here knows about agents."""
