"""What takes the user's keys: the message being written, menus and prompts."""
