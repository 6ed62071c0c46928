"""Records what each step changed in the workspace, and takes it back.

The `recorder` runs each `scan`, has `blame` say whose changes it found, and keeps them in the `store`. `git` spares it
from copying what the repository holds, and `revert` plans and writes an undo.
"""
