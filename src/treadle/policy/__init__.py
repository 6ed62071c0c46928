"""What may run: shell parsing, rules, grants, trust and secrets."""
