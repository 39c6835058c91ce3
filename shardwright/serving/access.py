"""Who may use the server."""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from shardwright.serving.errors import ApiError

KEY_VARIABLE = "SHARDWRIGHT_API_KEY"


@dataclass(frozen=True)
class Access:
    key: str | None = field(repr=False)
    loopback: bool

    def check(self, headers: Mapping[str, str]) -> None:
        if self.key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.strip().encode("latin-1"), self.key.encode())
            if not right or scheme.lower() != "bearer":
                message = "Send the server's API key as `Authorization: Bearer KEY`."
                raise ApiError(401, message, {"WWW-Authenticate": "Bearer"})
        elif self.loopback:
            # A web page can make its visitor's browser call loopback, but not under these names.
            urls = headers.get("origin", "//localhost"), f"//{headers.get('host', 'localhost')}"
            if not all(map(_is_local, urls)):
                raise ApiError(
                    403,
                    "With no API key, this server answers only requests from and to localhost. "
                    f"Start it with {KEY_VARIABLE} set.",
                )


def _is_local(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
