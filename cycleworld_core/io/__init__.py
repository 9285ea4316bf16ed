"""Video files, run folders and prompt scripts."""
