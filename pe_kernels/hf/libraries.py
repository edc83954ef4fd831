"""transformers and diffusers, neither of which is imported for a model of the other."""

import sys
from typing import Any

from torch import nn

_OLDEST_TRANSFORMERS = 5
_MODELS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model(module: nn.Module) -> bool:
    return any(_is(module, *each) for each in _MODELS.items())


def is_transformers_config(value: object) -> bool:
    return _is(value, "transformers.configuration_utils", "PreTrainedConfig")


def check_versions(model: nn.Module) -> None:
    if any(_is(each, *next(iter(_MODELS.items()))) for each in model.modules()):
        library: Any = sys.modules["transformers"]
        if int(library.__version__.split(".")[0]) < _OLDEST_TRANSFORMERS:
            raise ValueError(
                f"it needs transformers {_OLDEST_TRANSFORMERS} or later, got {library.__version__}"
            )
