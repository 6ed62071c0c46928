"""The Language Server Protocol client."""
