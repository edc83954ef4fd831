"""``embed``: look up rows, scale them, add to them or rotate them by position, and drop out."""
