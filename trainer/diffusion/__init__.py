"""Noise processes, the denoiser that they define, and its samplers. Plain torch."""
