"""Models: wire formats, provider quirks and guarded calls."""
