"""One file per stage of training."""
