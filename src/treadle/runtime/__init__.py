"""One open thread, and the fixed stages that its calls and requests pass."""
