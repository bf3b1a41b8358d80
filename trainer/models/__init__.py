"""Networks. Plain torch.

Each is called as `network(x, time, condition)`, with shapes (B, C, H, W), (B,) and (B, K), and returns x's shape.
"""
