"""Readers for common data layouts. They need no framework."""
