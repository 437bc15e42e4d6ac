import pytest

from gradpool._base.extras import needs


def test_a_missing_package_gives_the_install_command_in_one_line():
    with pytest.raises(ImportError) as raised, needs("demo", "the demo"):
        import a_package_that_is_not_there  # noqa: F401
    message = str(raised.value)
    assert "the demo needs a_package_that_is_not_there" in message
    assert 'pip install "gradpool[demo]"' in message
    assert 'pip install ".[demo]"' in message
    assert "\n" not in message


def test_a_broken_package_keeps_its_own_error():
    with pytest.raises(ImportError, match=r"^undefined symbol$"), needs("torch", "gradpool.torch"):
        raise ImportError("undefined symbol")
