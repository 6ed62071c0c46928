"""A project's files as a whole: finding them, and isolated copies of them."""
