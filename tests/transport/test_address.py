import pytest

from gradpool._transport import Address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("127.0.0.1:0", "127.0.0.1", 0),
        ("tcp://node-1.example:65535", "node-1.example", 65535),
        ("[::1]:80", "::1", 80),
        ("tcp://[fe80::1%eth0]:80", "fe80::1%eth0", 80),
    ],
)
def test_each_form_is_parsed_and_written_back(text, host, port):
    assert Address.parse(text) == (host, port)
    assert str(Address.parse(text)) == text.removeprefix("tcp://")


@pytest.mark.parametrize(
    "text",
    [
        *("", "host", ":80", "host:", "host:-1", "host:65536", "host:http", "host:80\n"),
        *("::1:80", "[::1]", "[host]:80", "http://host:80", "a..b:80", "a" * 64 + ":80", "a b:80"),
    ],
)
def test_a_malformed_address_is_refused_with_the_valid_forms(text):
    with pytest.raises(ValueError, match="expected host:port"):
        Address.parse(text)


def test_an_address_is_a_string():
    with pytest.raises(TypeError, match="string"):
        Address.parse(("127.0.0.1", 80))
