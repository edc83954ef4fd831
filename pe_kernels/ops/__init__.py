"""The ``torch.ops.pe_kernels`` ops, a folder for each.

=============  =======================================================================
schema.py      the arguments, their checks, and the layout of the outputs
reference.py   the definition, in torch's own ops
op.py          the gradient, and the registration
call.py        the function that the modules call, which FX records as one node
triton         the Triton kernels and their tiling; imported on first use
dtensor.py     the rule for DTensors; likewise
=============  =======================================================================

The C++ kernels of each op are in ``csrc/torch``.
"""
