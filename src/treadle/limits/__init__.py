"""What keeps a turn on course: its goal, no endless loops, the shape of its answer, pauses, help for small models."""
