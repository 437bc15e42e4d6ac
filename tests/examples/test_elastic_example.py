import re
from pathlib import Path

import pytest

from support.processes import gradpool

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic_digits.py"


@pytest.mark.slow
def test_the_job_loses_a_rank_gains_one_and_ends_where_one_process_does():
    done = gradpool("run", "--elastic", "-n", 3, EXAMPLE)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\d) ranks", done.stdout) == ["3", "2", "3"]
    accuracy, gap = re.search(r"accuracy (.*)%, within (\S+)", done.stdout).groups()
    assert float(accuracy) >= 95 and float(gap) < 1e-3
