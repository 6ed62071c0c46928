"""The only ways in and out of the sandbox's network: the proxy, relays to the user's ports, and published ports."""
