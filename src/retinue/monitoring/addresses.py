"""Where traces and alerts are sent."""

from __future__ import annotations

import httpx

from retinue.protocol.errors import ConfigError


def http_url(label: str, text: object) -> httpx.URL:
    """The message leaves the text out, since such an address is often a secret."""
    try:
        url = httpx.URL(text) if isinstance(text, str) else None
    except (httpx.InvalidURL, UnicodeError):
        url = None
    if url is None or url.scheme not in ("http", "https") or not url.host:
        raise ConfigError(f"{label} must be a URL that starts with http:// or https://.")
    return url
