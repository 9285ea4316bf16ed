"""Scores, the drift bound, the paper's protocols, and speed."""
