"""Small helpers that the rest of the package shares. Nothing here is public."""
