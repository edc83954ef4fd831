"""``add``: scale rows, add a sinusoid, a learned row, a ramp or nothing, and drop out."""
