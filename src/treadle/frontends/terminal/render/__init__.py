"""Turns a thread's events into lines to read."""
