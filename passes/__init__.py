"""The built-in passes, one job a file."""
