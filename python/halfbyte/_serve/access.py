"""Who may ask: anyone with the API key, or without one, programs on this machine but no web page."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from halfbyte._serve.errors import ApiError

_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_key(headers: Mapping[str, str], key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        raise ApiError(401, "the API key is missing or wrong; send `Authorization: Bearer KEY`", code="invalid_api_key")


def refuse_web_pages(headers: Mapping[str, str]) -> None:
    """Any page can make a browser post to the loopback address, and read the answer if its own name resolves there."""
    if "origin" in headers:
        raise ApiError(403, "requests from web pages need a server that was started with --api-key")
    host = _HOST.fullmatch(headers.get("host", ""))
    if not (host and is_loopback(host[1] or host[2] or "")):
        raise ApiError(403, "without --api-key, the Host header must be localhost or a loopback address")
