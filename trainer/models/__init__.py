"""Networks. Plain torch.

Each is called as `network(x, time, condition)`, with shapes (B, inputs, H, W), (B,) and (B, conditions), and returns
(B, outputs, H, W).
"""
