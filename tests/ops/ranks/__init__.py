"""Cases that run on several gloo processes. ``tests/ops/test_distributed.py`` starts them."""

import functools

CASES = {}  # name -> (number of processes, function of a 1-D mesh)


def case(*variants, world=2):
    """Register a function once, or once for each variant, which it gets after the mesh."""

    def register(function):
        for variant in variants:
            bound = functools.partial(lambda value, mesh: function(mesh, value), variant)
            CASES[f"{function.__name__}[{variant}]"] = (world, bound)
        if not variants:
            CASES[function.__name__] = (world, function)
        return function

    return register
