"""`gradpool watch`: a live page of a job, served by a process of its own."""
