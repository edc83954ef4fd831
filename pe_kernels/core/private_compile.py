"""The private names of torch's compiler. They are imported late, because the compiler is slow to.

Two faults of the compiler would reach our results, and are mended here in the graph that Dynamo
hands to it. If a torch lacks these names, the calls that need them are refused while tracing.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import private
from pe_kernels.core.checks import INT64_MAX

_RANDINT = (torch.randint, torch.ops.aten.randint.default)


def _translator() -> Any:
    """Dynamo's state for the function that it is tracing in this thread, or None."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(module, "tls", None), "current_tx", None)


@private.constant
def require(argument: str) -> None:
    """For code that Dynamo is tracing, whose ``argument`` needs one of the mends."""
    if not hasattr(getattr(_translator(), "output", None), "add_graph_finalizer"):
        raise RuntimeError(
            f"{argument} cannot be compiled on torch {torch.__version__}, which lacks the private "
            "names that make it right there; upgrade pe_kernels, or leave this call uncompiled"
        )


def _when_the_graph_is_whole(step: Callable[[fx.GraphModule], None]) -> None:
    if translator := _translator():
        translator.output.add_graph_finalizer(step)


def traced_frames() -> Iterator[Any]:
    """The calls that Dynamo is inside, innermost first, with ``f_code`` and ``f_globals``."""
    translator = _translator()
    frame = translator and translator.output.current_tx
    while frame:
        yield frame
        frame = frame.parent


def is_for_inductor() -> bool:
    """Whether the graph that is being traced goes to Inductor."""
    module = sys.modules.get("torch._inductor.virtualized")
    return module is not None and not isinstance(module.V.fake_mode, module.NullHandler)


def keep_seeds() -> None:
    """Has backward use the seeds that forward drew.

    To save memory, the compiler may repeat any op in backward, a random one too, and with new
    numbers (pytorch/pytorch#190758).
    """
    _when_the_graph_is_whole(_replay_seeds)


def _replay_seeds(graph: fx.GraphModule) -> None:
    """A random op that is marked for recomputation gets its generator's state back in backward."""
    from torch.utils.checkpoint import CheckpointPolicy

    for module in graph.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in filter(_is_a_seed_that_may_be_repeated, module.graph.nodes):
            # Inductor would put its own op, without the mark, in the place of any other overload.
            node.target = torch.ops.aten.randint.generator
            node.kwargs = {**node.kwargs, "generator": None}
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            module.recompile()


def _is_a_seed_that_may_be_repeated(node: fx.Node) -> bool:
    from torch._functorch import config

    if node.target not in _RANDINT or node.args[:1] != (INT64_MAX,) or len(node.args) != 2:
        return False
    return bool(
        config.activation_memory_budget < 1
        or config.aggressive_recomputation
        or not config.ban_recompute_not_in_allowlist
        or any("memory_budget" in name for name in node.meta.get("custom", ()))
    )


def guard_aliased_inputs(written: Sequence[Tensor]) -> None:
    """Ties a graph to the offsets of its inputs that interleave in the memory of ``written``.

    The compiler replaces such inputs by views of one buffer, at the offsets of the first call.
    Neither its guards nor the key of its cache hold them.
    """
    storages = [x.untyped_storage() for x in written]

    def guard(graph: fx.GraphModule) -> None:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import TensorProperty, TensorPropertySource

        offsets = []
        for storage in storages:
            for each in _interleaved(_inputs_in(graph, storage)):
                source = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                offsets.append(each.example.storage_offset())
        if offsets:  # a node that does nothing, but is part of the key
            with graph.graph.inserting_before(graph.graph.output_node()):
                graph.graph.call_function(operator.getitem, (offsets, 0))
            graph.recompile()

    _when_the_graph_is_whole(guard)


def _inputs_in(graph: fx.GraphModule, storage: torch.UntypedStorage) -> list[Any]:
    return [
        node.meta["grapharg"]
        for node in graph.graph.find_nodes(op="placeholder")
        if isinstance(x := node.meta.get("example_value"), Tensor)
        and x.layout == torch.strided
        and x.untyped_storage() is storage
    ]


def _interleaved(inputs: list[Any]) -> list[Any]:
    """Those that the compiler cannot tell from overlapping ones."""
    from torch._C._dynamo.guards import compute_overlapping_tensors

    found = compute_overlapping_tensors([each.example for each in inputs], symbolic=False)
    return [inputs[i] for i in sorted(found)]
