"""A plain job's life, from its claim to its outcome. It imports no feature."""
