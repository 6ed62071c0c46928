"""How an open thread serves its clients: the protocol, the events, the commands and the socket."""
