"""The runner that starts every command, the backends that confine it, and the network proxy."""
