"""What a store holds: contents, the picture of the workspace, and the ledger of changes."""
