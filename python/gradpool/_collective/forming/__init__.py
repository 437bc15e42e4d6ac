"""How processes find each other and become a group."""
