"""HTTP tools, declared in YAML or imported from OpenAPI."""
