"""Where a model is served, and how to name the place without its secrets."""

from __future__ import annotations

import os
from functools import lru_cache
from urllib.parse import urlsplit

from retinue.models.providers import Provider
from retinue.protocol.errors import ConfigError


def check_url(label: str, url: object) -> None:
    """The message leaves the URL out, since it may hold a password."""
    try:
        if isinstance(url, str) and url.isprintable() and " " not in url:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return
    except ValueError:
        pass
    raise ConfigError(f"{label} must be an http or https URL, such as 'http://localhost:8000/v1'.")


def find_url(provider: Provider, given: str | None) -> str:
    if url := given or provider.url:
        return url
    assert provider.url_env is not None
    url = os.environ.get(provider.url_env, "").strip()
    if not url:
        raise ConfigError(f"Set {provider.url_env} to your endpoint, or give the model a base_url.")
    check_url(provider.url_env, url)
    return url


@lru_cache(maxsize=1024)
def public_url(url: str) -> str:
    """The URL without the parts that can hold a secret: user, password and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
