"""``rope``: the rotation of q and k, with or without their RMS norm before it.

``rope_out`` writes the same into the caller's tensors. ``rope_backward`` is the gradient with a
norm; without one, the gradient is ``rope`` by the negated angle.
"""
