"""One module per tool, and what they share."""
