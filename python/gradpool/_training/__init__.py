"""Training loops' view of gradpool: thin layers over the client, the group and the one step."""
