"""Ties the checkpoint store to a thread's calls, turns and steps."""
