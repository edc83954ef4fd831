"""``rope``: the rotation of q and k, with or without their RMS norm before it.

Its angles come from the spec, from a table, or from learned frequencies. ``rope_out`` writes the
same into the caller's tensors. ``rope_backward`` is the gradient with a norm or with frequencies
that are trained. Otherwise the gradient is ``rope`` by the negated angle.
"""
