"""Parses bash command lines, and tells what their commands do."""
