import pytest

from unmoor.client.address import Address
from unmoor.errors import ServerError


@pytest.mark.parametrize(
    ("protocol", "url", "port", "expected"),
    [
        (None, "box", None, "grpc://box:8001"),
        ("http", "box", None, "http://box:8000"),
        ("metrics", "box", None, "http://box:8002"),
        (None, "box:9", None, "grpc://box:9"),
        ("http", "box:9", 7, "http://box:7"),
        (None, "::1", None, "grpc://[::1]:8001"),
        (None, "HTTP://[::1]:9/", None, "http://[::1]:9"),
        (None, "grpcs://box", None, "grpcs://box:8001"),
        ("openai", "https://box/llm/v1", None, "https://box:443/llm"),
    ],
)
def test_an_address_as_people_write_it(protocol, url, port, expected):
    assert Address.parse(protocol, url, port).url == expected


@pytest.mark.parametrize("url", ["", "box:port", "box:99999", "ftp://box", "a box", "[::1"])
def test_what_is_not_an_address_is_refused(url):
    with pytest.raises(ServerError, match="not an address"):
        Address.parse(None, url)


def test_a_key_cannot_add_a_header():
    with pytest.raises(ServerError, match="printable"):
        Address.parse("http", "box", api_key="key\r\nhost: other")
