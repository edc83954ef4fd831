"""Patches a module by giving it a subclass of its own class.

The object stays, with its weights, buffers and hooks, so checkpoints, optimizers and
``isinstance`` see no change, and nothing that another model uses is touched.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

# A pickle holds a patch's name and ``blank``, and nothing else of this package.
PATCHES: dict[str, "Patch"] = {}


class Patch:
    """One way to change a module."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        PATCHES[cls.name] = cls()

    def fits(self, module: nn.Module) -> bool:
        raise NotImplementedError

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        """The methods that replace those of ``base``."""
        return {}

    def bases(self, base: type[nn.Module]) -> tuple[type, ...]:
        return (base,)

    def enter(self, module: Any) -> None:
        """Runs once the module is patched. Any state goes into its attribute ``_pe``."""

    def leave(self, module: Any) -> None:
        """Runs before the module is restored."""


class _Forward:
    """A patch's ``forward``, which only instances have.

    Tools such as modelopt take a subclass for a class that they know only if the two classes have
    the same ``forward``.
    """

    def __init__(self, base: type[nn.Module]) -> None:
        self.base = base

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self.base.forward if module is None else module._pe_forward


_subclasses: dict[tuple[str, type], type[nn.Module]] = {}  # shared, as compiled code then is


def _subclass(name: str, base: Any) -> type[nn.Module]:
    """A new one if a user has edited the last: the edit was meant for the models that had it."""
    if (name, base) not in _subclasses or _is_edited(_subclasses[name, base]):
        _subclasses[name, base] = _new_subclass(name, base)
    return _subclasses[name, base]


def _is_edited(cls: Any) -> bool:
    changed = {name for name, x in vars(cls).items() if x is not cls._pe_members.get(name)}
    return not changed <= {"_pe_members", "__slotnames__"}  # pickle adds the last


def _new_subclass(name: str, base: Any) -> type[nn.Module]:
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        """``type(module)(config)`` makes a new module, which is not patched."""
        if is_outermost(self):
            object.__setattr__(self, "__class__", base)
        base.__init__(self, *args, **kwargs)
        if patch_of(self):  # of a user's subclass of this class
            PATCHES[name].enter(self)

    def reduce(self: Any, protocol: int) -> Any:
        if not is_outermost(self) or _is_edited(type(self)):
            return base.__reduce_ex__(self, protocol)
        return blank, (name, base), self.__getstate__()

    members: dict[str, Any] = PATCHES[name].members(base) | {"__init__": init}
    for method, function in members.items():  # libraries read their signatures
        functools.update_wrapper(function, getattr(base, method), updated=())
    if "forward" in members:
        members["_pe_forward"] = members.pop("forward")
    members |= {"_pe_patch": name, "_pe_base": base, "__reduce_ex__": reduce}
    # transformers and FSDP choose modules by the name, and the first tells its own by the module.
    members["__module__"] = base.__module__
    cls: Any = type(base.__name__, PATCHES[name].bases(base), members)
    if "_pe_forward" in members:  # now, or a base's __init_subclass__ might replace it
        cls.forward = _Forward(base)
    cls._pe_members = dict(vars(cls))
    return cls  # type: ignore[no-any-return]


def blank(name: str, base: Any) -> nn.Module:
    """A patched module without state, for pickle and deepcopy to fill."""
    return object.__new__(_subclass(name, base))


def patch_of(module: nn.Module) -> Patch | None:
    return PATCHES.get(getattr(type(module), "_pe_patch", ""))


def unpatched_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_pe_base", type(module))


def is_outermost(module: nn.Module) -> bool:
    return "_pe_base" in vars(type(module))


def has_own_forward(module: nn.Module) -> bool:
    """Whether a forward on the instance would hide the patch."""
    return "forward" in vars(module) and not _bound_forwards(module)


def install(module: Any, patch: Patch) -> None:
    _set_class(module, _subclass(patch.name, module.__class__))
    patch.enter(module)


def remove(module: Any) -> None:
    PATCHES[module._pe_patch].leave(module)
    vars(module).pop("_pe", None)
    _set_class(module, module._pe_base)


def _bound_forward(module: nn.Module) -> Any:
    return inspect.getattr_static(type(module), "forward").__get__(module)


def _bound_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hooks of accelerate and diffusers keep the class's forward, already bound."""
    bound = _bound_forward(module)
    holders = [module, *getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())]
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
        holder[name] = _bound_forward(module)
