"""The terminal app. Finished output is written once to native scrollback, and only a small live area is repainted."""
