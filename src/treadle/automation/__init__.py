"""Runs with nobody watching: until a check passes, several attempts, batches, replay."""
