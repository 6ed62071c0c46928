"""Records what each step changed in the workspace, and takes it back.

The `recorder` runs each `scan` and keeps what it finds in the `store`. `git` spares it from copying what the repository
holds, and `revert` plans and writes an undo.
"""
