"""Finds what has changed in the workspace, and who changed it."""
