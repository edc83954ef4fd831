"""``embed_backward``: the gradient of a lookup. For each id, ``scale`` times the sum of its rows.

Each row is first masked as dropout masked it, and inversely rotated if the lookup rotated.
"""
