"""What a server is doing: `gradpool status`, and the metrics for Prometheus."""
