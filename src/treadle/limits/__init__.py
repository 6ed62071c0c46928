"""What a turn must stay within: its budget, no endless loops, the shape of its answer."""
