"""Previews and runs, rendered for terminals and browsers."""
