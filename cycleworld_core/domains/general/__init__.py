"""The published generators, which read any English and have no truth."""
