"""Timing, and counting work and memory."""
