"""``rope``: the rotation of q and k, with or without their norm before it.

Its angles come from the spec, from a table, or from learned frequencies. With ``key_heads``, its
one input is a fused projection of q, k and v. ``rope_out`` writes the same into the caller's
tensors. ``rope_backward`` is the gradient with a norm, with frequencies that are trained, or of a
fused projection. Otherwise the gradient is ``rope`` by the negated angle.
"""
