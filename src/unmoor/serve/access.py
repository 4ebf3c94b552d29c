"""Who may do what, on every protocol."""

import hmac
import ipaddress
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from unmoor.errors import ServerError
from unmoor.serve.failures import AuthenticationError, ForbiddenError

Needs = Literal["nothing", "key", "control"]


@dataclass(frozen=True)
class Access:
    api_key: str | None
    loopback: bool  # only this machine can reach the server

    def check(self, needs: Needs, authorization: bytes) -> None:
        if needs == "nothing":
            return
        if self.api_key:
            scheme, _, key = authorization.partition(b" ")
            if not hmac.compare_digest(key.strip(), self.api_key.encode()) or scheme.lower() != b"bearer":
                raise AuthenticationError("The API key is missing or wrong. Send 'Authorization: Bearer KEY'.")
        elif needs == "control" and not self.loopback:
            raise ForbiddenError("On a network address, models load and unload only if the server has an --api-key.")

    def check_browser(self, host: bytes, origin: bytes | None) -> None:
        """Keeps other sites' pages out, also one whose own name has been pointed at this machine.

        Such a page cannot know the key, so a server that has one may be called by any name, as through a proxy.
        """
        if origin is not None and origin.partition(b"://")[2].lower() != host.lower():
            raise ForbiddenError("Requests from a web page of another origin are refused.")
        if not self.api_key and (self.loopback or origin is not None) and not _is_local_name(host):
            raise ForbiddenError("Call this server by 'localhost' or by its address, or start it with an --api-key.")


def check_key(api_key: str | None) -> None:
    """An empty key, as from a shell variable that is not set, must not mean an open server."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ServerError("The API key must be one or more printable ASCII characters, with no spaces.")


@lru_cache(16)
def _is_local_name(host: bytes) -> bool:
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    try:
        ipaddress.ip_address(name)  # no site can point an address anywhere else
    except ValueError:
        return name in ("", "localhost", "host.docker.internal") or name.endswith(".localhost")
    return True
