"""What the callbacks of `gradpool.huggingface` and `gradpool.lightning` share."""
