"""Tells this machine from others, without asking DNS."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv6Address, ip_address


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return host.lower() == "localhost" or bool(address and address.is_loopback)
