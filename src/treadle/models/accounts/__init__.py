"""Where a request's credentials come from: a key, a command, a cloud's own library, or a sign-in."""
