"""What Treadle does outside the sandbox for a command's git: changes to protected files, and work with secrets."""
