"""The base of our modules. Assigning one of their settings applies, or raises."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn

from pe_kernels.core import checks, private, tracers

Value = TypeVar("Value")

EMBEDDING_SIZES = {"num_embeddings": 0, "embedding_dim": 1}
RENAME = "If the attribute is your own, give it another name"

_PLAIN = (type(None), bool, int, float, str, tuple)


class Setting(Generic[Value]):
    """An attribute that is kept elsewhere than under its name. ``Module`` assigns it.

    Without ``write``, it can be assigned only the value that it has.
    """

    def __init__(
        self, read: Callable[[Any], Value], write: Callable[[Any, Any], None] | None = None
    ) -> None:
        self.read, self.write = read, write

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Value:
        return self if module is None else self.read(module)  # type: ignore[return-value]


class Module(nn.Module):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            for name, ours in vars(base).items():
                if isinstance(ours, Setting) and not isinstance(own := getattr(cls, name), Setting):
                    raise TypeError(
                        f"{name} cannot be overridden, got {own!r:.80} in {cls.__name__}: the "
                        f"result would ignore it. Use the constructor or forward. {RENAME}"
                    )

    def __setattr__(self, name: str, value: Any) -> None:
        setting = getattr(type(self), name, None)
        if not isinstance(setting, Setting):
            value = self._checked(name, value)
            if isinstance(value, nn.Parameter):
                _keep_frozen(self._parameters.get(name), value)
            super().__setattr__(name, value)
        elif setting.write is not None:
            setting.write(self, value)
        elif not (isinstance(value, _PLAIN) and _is_same(setting.read(self), value)):
            raise AttributeError(
                f"{name} cannot be changed, got {value!r:.80}; build a new {type(self).__name__}. "
                f"{RENAME}"
            )

    def _checked(self, name: str, value: Any) -> Any:
        """The value to store in a plain attribute. It raises for one that would not apply."""
        return value

    def _check_describes_weight(self, name: str, value: Any, sizes: dict[str, int]) -> None:
        """Refuses a size, a device or a dtype that the weight lacks, since only the weight is read.

        ``sizes`` has the dim that each size names, and they follow a new weight.
        """
        if name == "weight" and isinstance(value, Tensor) and value.dim() == 2:
            self.__dict__.update({size: value.shape[dim] for size, dim in sizes.items()})
        weight = getattr(self, "weight", None) if name in (*sizes, "device", "dtype") else None
        if not isinstance(weight, Tensor) or weight.dim() != 2:  # as FSDP leaves it between steps
            return
        present: Any
        if name in sizes:
            present, remedy = weight.shape[sizes[name]], "assign a new weight first"
        else:
            present, remedy = getattr(weight, name), "call .to()"
        if name == "device" and isinstance(value, str | torch.device):
            value = present if torch.device(value).type == present.type else value
        if isinstance(value, Tensor | nn.Module) or value != present:
            raise AttributeError(
                f"{name} must be the weight's, {present}, got {value!r:.80}; {remedy}. {RENAME}"
            )

    def _dropout_in_mode(self, dropout: Any, *inputs: object) -> Any:
        """``dropout`` in training mode, and else 0. An FX graph decides that each time it runs."""
        if type(dropout) is float and dropout == 0:
            return dropout
        for each in inputs:
            if isinstance(each, fx.Proxy):
                tracer: Any = each.tracer
                path = f"{tracer.path_of_module(self)}._pe_mode".lstrip(".")
                return dropout_in_mode(dropout, tracer.create_proxy("get_attr", path, (), {}), each)
        return dropout_in_mode(dropout, self, None)

    @property
    def _pe_mode(self) -> nn.Module:
        """A traced graph takes this as a child, which then follows its ``train`` and ``eval``."""
        return nn.Module().train(self.training)

    def __prepare_scriptable__(self) -> NoReturn:
        tracers.refuse_script()


class SelfInitialising(Module):
    """One that is initialised when transformers loads a checkpoint that lacks its parameter.

    transformers builds a model on the meta device, and then initialises what is missing, by type.
    All that it does to a type that it does not know is to mark it as initialised.
    """

    _was_built_empty: bool  # and has not been loaded since

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_hf_initialized" and self._was_built_empty:
            if all(map(_is_blank, self.parameters())):
                self.reset_parameters()
            self._was_built_empty = any(each.is_meta for each in self.parameters())
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if any(prefix + name in state_dict for name in self._parameters):
            self._was_built_empty = False


def _is_blank(parameter: nn.Parameter) -> bool:
    """Whether transformers has not loaded it, and nothing has written to it."""
    return not getattr(parameter, "_is_hf_initialized", False) and not private.edit_count(parameter)


def _is_same(present: object, value: object) -> bool:
    return isinstance(present, _PLAIN) and present == value


def _keep_frozen(old: nn.Parameter | None, new: nn.Parameter) -> None:
    """As ``load_state_dict(assign=True)`` does. transformers makes all that it loads trainable."""
    if old is not None and old.is_meta and not old.requires_grad:
        new.requires_grad_(False)


@fx.wrap
def dropout_in_mode(dropout: float, mode: nn.Module, x: object) -> float:
    """``x`` keeps the call in a graph that is unpickled, which traces it again."""
    dropout = checks.probability("dropout", dropout)
    return dropout if mode.training else 0.0
