"""An op's arguments are the fields of a dataclass. Its schemas are derived from them.

Stored programs hold those schemas. So an op may only gain a field that has a default and is marked
``ADDED``, which puts it after all the others.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

Self = TypeVar("Self", bound="Arguments")

SymInt = Annotated[int, "SymInt"]  # an int that may vary in a compiled graph
Written = Annotated[Sequence[Tensor], "written"]

# Metadata of a field.
PYTHON_ONLY = {"python_only": True}  # the C++ op lacks it
ADDED = {"added": True}

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Written: "Tensor(a!)[]",
    int: "int",
    int | None: "int?",
    SymInt: "SymInt",
    SymInt | None: "SymInt?",
    float: "float",
    bool: "bool",
    Sequence[Tensor]: "Tensor[]",
    Sequence[int]: "int[]",
    Sequence[bool]: "bool[]",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
}
_SHARED_TENSORS = ("scales", "seed", "token_numbers", "positions", "offsets")
_NAMES_IN_ERRORS = {"table": "the learned table", "offsets": "offset"}


def _is_tensor(annotation: object) -> bool:
    return _SCHEMA_TYPES[annotation] in ("Tensor", "Tensor?")


@dataclass(kw_only=True)
class Arguments:
    # As given to ``use_backend``. None is the choice of the thread that runs the call.
    backend: str | None = field(default=None, metadata=PYTHON_ONLY)

    tensor_fields = tuple[str, ...]()  # of each subclass, its own first

    def __init_subclass__(cls) -> None:
        own = [name for name, kind in inspect.get_annotations(cls).items() if _is_tensor(kind)]
        cls.tensor_fields = (*own, *cls.tensor_fields)

    def by_name(self, base: type["Arguments"] | None = None) -> dict[str, Any]:
        """Its fields, or those that it has from a ``base`` class."""
        if base is None and not torch.compiler.is_dynamo_compiling():  # which cannot trace this
            return dict(vars(self))
        return {name: getattr(self, name) for name in (base or self).__dataclass_fields__}

    def replace(self: Self, **changes: Any) -> Self:
        return type(self)(**(self.by_name() | changes))

    def tensors(self) -> dict[str, Tensor]:
        """Those that are given, by the names that errors use."""
        return {
            _NAMES_IN_ERRORS.get(name, name): x
            for name in self.tensor_fields
            if (x := getattr(self, name)) is not None
        }

    def trained_tensors(self) -> dict[str, Tensor]:
        """Those that need a gradient, by field."""
        trained = {}
        for name in self.tensor_fields if torch.is_grad_enabled() else ():
            if (x := getattr(self, name)) is not None and x.requires_grad:
                trained[name] = x
        return trained

    @property
    def working_dtype(self) -> torch.dtype:
        """float32, or float64 if that is the dtype of any data."""
        raise NotImplementedError

    def fits_cpp_op(self) -> bool:
        """Whether the C++ op takes the shapes of a valid call as they are."""
        raise NotImplementedError


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    for x in tensors:
        if x is not None and x.dtype is torch.float64:
            return torch.float64
    return torch.float32


class Signature:
    """The arguments of the Python op or of the C++ op, in the order of its schema."""

    def __init__(self, arguments: type[Arguments], *, in_cpp: bool) -> None:
        fields = sorted(dataclasses.fields(arguments), key=_place)
        fields = [x for x in fields if not (in_cpp and x.metadata.get("python_only"))]
        self.names = tuple(x.name for x in fields)
        self.tensor_names = tuple(x.name for x in fields if _is_tensor(x.type))
        self.text = ", ".join(map(_declaration, fields))


def _place(argument: dataclasses.Field[Any]) -> tuple[int, int]:
    """An op's own tensors, the shared ones, the options, ``backend``, and then what was added.

    ``csrc/torch/library.cpp`` has the same schemas, and its ops take their arguments in this order.
    """
    if argument.metadata.get("added"):
        return 4, 0
    if argument.name == "backend":
        return 3, 0
    if argument.name in _SHARED_TENSORS:
        return 1, _SHARED_TENSORS.index(argument.name)
    return (0, 0) if _is_tensor(argument.type) else (2, 0)


def _declaration(argument: dataclasses.Field[Any]) -> str:
    default = f"={argument.default!r}" if argument.metadata.get("added") else ""
    return f"{_SCHEMA_TYPES[argument.type]} {argument.name}{default}"
