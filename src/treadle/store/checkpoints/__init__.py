"""Records what each step changed in the workspace, and undoes it."""
