"""Loading, saving and adding worlds."""
