import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "poisoned_silo.py"


def test_one_bad_silo_ruins_the_mean_but_not_the_robust_rules():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    mean, *robust = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert mean < 30 and len(robust) == 3 and min(robust) > 85
    assert printed.count(": refused (") == 7 and "it worked" not in printed
