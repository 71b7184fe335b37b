"""Development tools. Nothing here ships in the package."""
