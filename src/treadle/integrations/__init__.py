"""Other programs that take part in a thread: MCP servers, hooks, language servers, sub-agents."""
