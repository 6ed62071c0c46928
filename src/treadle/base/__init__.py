"""What every layer shares, and none owns: settings, HTTP, git, shell parsing, diffs, secrets."""
