"""One module per wire protocol, over one transport; the model catalogue; recovery from faults."""
