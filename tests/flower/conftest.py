"""Flower pins other versions than the rest of the tests use: run these with `make test-flower`."""

import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads it on import
