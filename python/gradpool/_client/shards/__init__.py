"""One model spread over several servers."""
