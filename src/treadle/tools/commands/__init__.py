"""The `shell` and `job` tools."""
