"""Typed settings, where they are read from, and the folders that Treadle keeps its own files in."""
