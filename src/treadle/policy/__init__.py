"""What may run: shell parsing, rules, grants, trust and secrets."""

PROJECT_SETTINGS = (".treadle/config.toml", ".mcp.json")
"""A project's files that take effect only once it is trusted."""
