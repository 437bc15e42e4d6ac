import pytest

from support.released import ReleasedProcess


@pytest.fixture(scope="session")
def released():
    with ReleasedProcess() as process:
        yield process
