"""Roles, the model loop and its exits."""
