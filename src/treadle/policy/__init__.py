"""What may run: rules, the decision that they lead to, remembered answers and trust."""
