"""`gradpool run`: the ranks of one job on this machine."""
