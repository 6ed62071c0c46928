"""One module per wire protocol. Each turns a request into bytes, and bytes into chunks, and opens nothing."""
