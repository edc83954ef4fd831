"""transformers and diffusers, neither of which is imported for a model of the other."""

import sys
from typing import Any

from torch import nn

_OLDEST_TRANSFORMERS = 5


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_of_transformers(module: nn.Module) -> bool:
    return _is(module, "transformers.modeling_utils", "PreTrainedModel")


def is_of_diffusers(module: nn.Module) -> bool:
    return _is(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_model(module: nn.Module) -> bool:
    return is_of_transformers(module) or is_of_diffusers(module)


def is_transformers_config(value: object) -> bool:
    return _is(value, "transformers.configuration_utils", "PreTrainedConfig")


def check_versions(model: nn.Module) -> None:
    if any(map(is_of_transformers, model.modules())):
        library: Any = sys.modules["transformers"]
        if int(library.__version__.split(".")[0]) < _OLDEST_TRANSFORMERS:
            raise ValueError(
                f"it needs transformers {_OLDEST_TRANSFORMERS} or later, got {library.__version__}"
            )
