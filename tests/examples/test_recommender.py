import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "recommender.py"


@pytest.mark.slow
def test_workers_on_shards_reach_one_processs_error():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, EXAMPLE], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    alone, together = map(float, re.findall(r"error ([\d.]+)", done.stdout))
    assert alone < 0.36  # the noise is 0.3, and an untrained model's error is above 1
    assert abs(together - alone) < 0.005
