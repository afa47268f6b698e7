"""Containers, the input schema, categories, row hashes, coverage levels and errors."""
