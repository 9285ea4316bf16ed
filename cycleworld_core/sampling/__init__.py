"""Making video, one chunk at a time."""
