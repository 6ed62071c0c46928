"""What is read from the user's repository. Nothing is written there."""
