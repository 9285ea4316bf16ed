"""Clips, prompts and sampled data to train on."""
