"""`gradpool serve`: a server as a process of its own."""
