"""Fixtures that use the library itself."""
