"""The `treadle` command and its sub-commands."""
