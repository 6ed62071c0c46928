"""Records what each step changed in the workspace, and undoes it.

`feature` is the way in. `calls` puts each call between two looks, which `looking` takes and enters in `storage`.
`git` spares them from copying what the repository holds, and `undoing` reads the record back.
"""
