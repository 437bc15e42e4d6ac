"""The short form of the elastic part of `make chaos`."""

import pytest

from support import elastic_chaos


@pytest.mark.slow
def test_a_job_that_meets_each_fault_once_ends_at_one_processs_weights():
    assert elastic_chaos.run(elastic_chaos.FAULTS, seed=0) > 300
