"""Threads' files: writing, reading, listing and searching them."""
