"""Namespaced, versioned values, and who may read and write them."""
