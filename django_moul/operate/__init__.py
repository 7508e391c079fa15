"""What operators do and ask: retry, cancel, prune, search and statistics."""
