"""Worlds trained on users' own data, whose truth is the held-out data."""
