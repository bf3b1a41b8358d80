"""Is the model good, and does it copy? Held-out error, feature distances, near-copies and the report."""
