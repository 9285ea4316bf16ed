"""What each kind of world knows beyond its weights. Only `registry.py` imports these packages."""
