"""Where a server listens."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from unmoor.errors import ServerError

DEFAULT_PORTS = {"grpc": 8001, "http": 8000, "openai": 8000, "metrics": 8002}


@dataclass(frozen=True)
class Address:
    protocol: str  # a key of DEFAULT_PORTS
    host: str
    port: int
    api_key: str | None = field(default=None, repr=False)
    tls: bool = False
    path: str = ""  # in front of every HTTP route

    @classmethod
    def parse(cls, protocol: str | None, url: str, port: int | None = None, api_key: str | None = None) -> "Address":
        """`url` is `HOST`, `HOST:PORT` or a URL. With no protocol its scheme decides, and with no scheme it is gRPC."""
        bare_ipv6 = url.count(":") > 1 and "[" not in url and "//" not in url
        try:
            parts = urlsplit(f"//[{url}]" if bare_ipv6 else url if "://" in url else f"//{url}")
            port = port or parts.port
        except ValueError as error:
            raise ServerError(f"'{url}' is not an address: {error}.") from error
        if not parts.hostname or parts.scheme not in ("", "http", "https", "grpc", "grpcs") or " " in url:
            raise ServerError(f"'{url}' is not an address. Give HOST, HOST:PORT or a URL such as https://HOST:PORT.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ServerError("The API key may hold only printable ASCII characters.")
        protocol = protocol or ("http" if parts.scheme.startswith("http") else "grpc")
        tls = parts.scheme in ("https", "grpcs")
        port = port or (443 if parts.scheme == "https" else DEFAULT_PORTS[protocol])
        return cls(protocol, parts.hostname, port, api_key, tls, parts.path.rstrip("/").removesuffix("/v1"))

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'grpc' if self.protocol == 'grpc' else 'http'}{'s' * self.tls}://{self.authority}{self.path}"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def unreachable(self, cause: object) -> ServerError:
        remedy = "Start a server with `unmoor start`, or check -i, -u and -p."
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            remedy = "To trust its certificate, name the file in SSL_CERT_FILE."
        return ServerError(f"No answer from {self.url} ({cause}). {remedy}")
