"""Which ops a call runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


def ops(function, *args, **kwargs):
    with Watcher() as watcher:
        function(*args, **kwargs)
    return [str(op.overloadpacket) for op in watcher.seen]
