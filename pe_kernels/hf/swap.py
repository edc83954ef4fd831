"""Patches a module by giving it a subclass of its own class.

The object stays, with its weights, buffers and hooks, so checkpoints, optimizers and
``isinstance`` see no change, and nothing that another model uses is touched.

Pickles name ``blank``, the roles and the classes of their state: these must stay importable.
"""

import copy
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

from pe_kernels.hf.rebind import Binding


class Role:
    """What a patched module does differently. ``_pe`` is all that is added to its state."""

    _stock: ClassVar[type[nn.Module]]
    _role: ClassVar[type["Role"]]
    _key: ClassVar[Any]
    # What was probed: the stock class's methods by name, and the globals that they rely on.
    _probed: ClassVar[tuple[tuple[str, Any], ...]]
    _bindings: ClassVar[tuple[Binding, ...]]
    _pe: Any

    @classmethod
    def _subclass(cls, stock: type[nn.Module], key: Any) -> type[nn.Module]:
        """The class for a ``stock`` module in this role."""
        return derive(cls, stock, (cls, stock), key)

    def _enter(self) -> None:
        """Runs once the module is patched."""

    def _leave(self) -> None:
        """Runs before the module is restored."""

    def _is_outdated(self) -> bool:
        """Whether the code that was probed has since been replaced."""
        for scope, name, value in self._bindings:
            if scope.get(name) is not value:
                return True
        for name, method in self._probed:  # noqa: SIM110 - as in still_has
            if getattr(self._stock, name) is not method:
                return True
        return False

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class made at run time has no name to import, so it is made again on loading.
        this: Any = self
        return blank, (self._role, self._stock, self._key, self._is_outdated()), this.__getstate__()


class Change(NamedTuple):
    """One module to patch."""

    name: str
    module: nn.Module
    role: type[Role]
    state: Any = None
    key: Hashable = None  # what the subclass depends on, besides the role and the stock class


_classes: dict[object, type[nn.Module]] = {}


def derive(
    role: type[Role],
    stock: type[nn.Module],
    bases: tuple[type, ...],
    key: Any,
    bindings: Sequence[Binding] = (),
    version: Hashable = None,
    members: Callable[[], dict[str, Any]] = dict,
    methods: Sequence[tuple[str, Any]] = (),
) -> type[nn.Module]:
    """One class for all modules that are patched alike, so that they share compiled code.

    ``methods`` were probed along with ``forward``. ``version`` tells apart the states of whatever
    else ``members`` depends on.
    """
    probed = (("forward", stock.forward), *methods)
    identity = (role, stock, key, probed, version, *(id(each[2]) for each in bindings))
    if identity not in _classes:
        own = {"_role": role, "_stock": stock, "_key": key, "_probed": probed}
        own |= {"_bindings": tuple(bindings)}
        own |= {"__module__": role.__module__, "__init__": _builds_stock(stock)}
        # The name is kept because transformers and FSDP choose modules by it.
        _classes[identity] = type(stock.__name__, bases, own | members())
    return _classes[identity]


def _builds_stock(stock: type[nn.Module]) -> Callable[..., None]:
    """``type(module)(config)`` makes a new module, which nothing has probed."""

    @functools.wraps(stock.__init__)
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "__class__", stock)
        stock.__init__(self, *args, **kwargs)

    return init


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module._stock if isinstance(module, Role) else type(module)


def blank(
    role: type[Role], stock: type[nn.Module], key: Any, is_outdated: bool = False
) -> nn.Module:
    """A patched module without state, for pickle and deepcopy to fill."""
    cls: Any = role._subclass(stock, key)
    return object.__new__(_outdated(cls) if is_outdated else cls)


@functools.cache
def _outdated(cls: Any) -> type[nn.Module]:
    """A class is made from the code as it is now, which was not probed if it had changed."""
    return type(cls.__name__, (cls,), {"_stock": cls._stock, "_probed": (("forward", None),)})


# A module's plain attributes, by name.
Settings = tuple[tuple[str, Any], ...]


def settings_of(module: nn.Module) -> Settings:
    return tuple(
        (name, copy.copy(value))
        for name, value in vars(module).items()
        if _is_plain(value)
        # A dynamic schedule keeps the longest recent length.
        and not (name == "training" or name.startswith("_") or name.endswith("len_cached"))
    )


def _is_plain(value: object) -> bool:
    values = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(each, (int, float, str, type(None))) for each in values)


def still_has(module: nn.Module, settings: Settings) -> bool:
    for name, value in settings:  # noqa: SIM110 - a generator would double the cost
        if getattr(module, name, None) != value:
            return False
    return True


def is_patched(module: nn.Module) -> bool:
    return isinstance(module, Role)


def is_outermost(module: nn.Module) -> bool:
    return "_stock" in vars(type(module))


def check(change: Change) -> None:
    """Raise if ``install`` would fail or have no effect."""
    module = change.module
    if "forward" in vars(module) and not _bound_forwards(module):
        raise ValueError(f"{change.name} has a forward of its own, which would hide the patch")
    if is_patched(module) and not is_outermost(module):
        raise ValueError(f"{change.name} became a {type(module).__name__} after it was patched")
    change.role._subclass(stock_class(module), change.key)


def install(change: Change) -> None:
    module: Any = change.module
    if is_patched(module):
        remove(module)
    _set_class(module, change.role._subclass(type(module), change.key))
    vars(module)["_pe"] = change.state
    module._enter()


def remove(module: Any) -> None:
    module._leave()
    del vars(module)["_pe"]
    _set_class(module, module._stock)


def diffusers_hooks(module: nn.Module) -> Any:
    """Their registry, if it has any."""
    return vars(module).get("_diffusers_hook")


def _bound_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hooks of accelerate and diffusers keep the class's forward, already bound."""
    bound = types.MethodType(type(module).forward, module)
    holders = [module, *getattr(diffusers_hooks(module), "_fn_refs", ())]
    return [
        (vars(holder), name)
        for holder in holders
        for name in ("forward", "_old_forward", "original_forward")
        if vars(holder).get(name) == bound
    ]


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    places = _bound_forwards(module)
    module.__class__ = cls
    for holder, name in places:
        holder[name] = types.MethodType(cls.forward, module)
