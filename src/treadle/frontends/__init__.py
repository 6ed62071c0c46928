"""Treadle's front ends. Each uses only the public library."""
