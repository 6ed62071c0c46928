"""Many tasks, each in its own copy of a repository, on this machine or on a Ray cluster."""
