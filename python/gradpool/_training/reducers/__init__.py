"""The ways to average gradients over a group: at once, in buckets, and as sparse rows."""
