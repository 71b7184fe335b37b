"""Fields of arguments and results that need a permission."""
