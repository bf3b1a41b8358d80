"""Imago's own callbacks: all that a run does besides taking steps."""
