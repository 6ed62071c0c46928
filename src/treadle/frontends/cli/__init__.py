"""The `treadle` command: one module per sub-command."""
