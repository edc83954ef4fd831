"""Which ops a call runs, and what it allocates."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


def allocations(profile):
    """In bytes, from a profile with `profile_memory`. The C++ ops allocate through no torch op."""
    events = profile.profiler.kineto_results.events()
    return [each.nbytes() for each in events if each.name() == "[memory]" and each.nbytes() > 0]


def ops(function, *args, **kwargs):
    with Watcher() as watcher:
        function(*args, **kwargs)
    return [str(op.overloadpacket) for op in watcher.seen]
