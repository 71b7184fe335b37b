"""Topologies, the runtime and the Ray actors that host roles."""
