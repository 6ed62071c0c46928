"""Code review: a read-only sub-agent reports located findings on a set of changes."""
