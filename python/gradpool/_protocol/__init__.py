"""What a client and a server tell each other: messages, settings and statistics."""
