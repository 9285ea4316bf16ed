"""Elastic balls in a box: the hard case, where the cycle does not help."""
