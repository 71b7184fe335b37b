"""Tools: contracts, observations and where tools come from."""
