"""`gradpool export`: a server's model as a file that other libraries load."""
