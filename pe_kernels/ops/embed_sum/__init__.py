"""``embed_sum``: add lookups and rows, add an encoding, norm, and drop out."""
