"""One training loop, a file per stage, and the recipes that chain them."""
