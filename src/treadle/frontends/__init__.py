"""Treadle's faces. Each uses only the public library."""
