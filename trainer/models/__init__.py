"""Networks and autoencoders. Plain torch."""
