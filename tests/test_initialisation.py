"""Modules that are built on the meta device, as transformers builds them."""

import pytest
import torch
from torch import nn

import pe_kernels as pe

transformers = pytest.importorskip("transformers", minversion="5")

BUILDERS = {
    "LearnedRotary": lambda: pe.LearnedRotary([1.0, 0.3], layout="half"),
    "RelativeBias": lambda: pe.RelativeBias(2),
}
both = pytest.mark.parametrize("name", BUILDERS)


def holding(build, initialise=None):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear, self.part = nn.Linear(2, 2), build()
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if initialise and module is self.part:
                initialise(only_parameter(module))

    return Model


def only_parameter(module):
    (parameter,) = module.parameters()
    return parameter


@both
@pytest.mark.parametrize("how", ["assigned", "loaded", "copied"])
def test_trained_values_outlast_a_later_post_init(name, how):
    state = {key: torch.full_like(x, 7) for key, x in BUILDERS[name]().state_dict().items()}
    with torch.device("meta"):
        module = BUILDERS[name]()
    if how != "assigned":
        module.to_empty(device="cpu")
    if how == "copied":
        only_parameter(module).detach().fill_(7)
    else:
        module.load_state_dict(state, assign=how == "assigned")
    assert not hasattr(module, "_is_hf_initialized") and only_parameter(module).eq(7).all()
    assert only_parameter(holding(lambda: module)(transformers.BertConfig()).part).eq(7).all()


@both
def test_a_read_changes_nothing(name):
    with torch.device("meta"):
        module = BUILDERS[name]()
    (key,) = module.state_dict()
    setattr(module, key, nn.Parameter(torch.full(only_parameter(module).shape, 7.0)))
    assert not hasattr(module, "_is_hf_initialized") and only_parameter(module).eq(7).all()


@both
def test_a_models_own_initialisation_of_what_a_checkpoint_lacks_stays(name, tmp_path):
    holding(nn.Identity)(transformers.BertConfig()).save_pretrained(tmp_path)
    model = holding(BUILDERS[name], nn.init.ones_).from_pretrained(tmp_path)
    assert only_parameter(model.part).eq(1).all()


@pytest.mark.parametrize("is_saved", [True, False])
def test_what_was_built_frozen_stays_frozen(is_saved, tmp_path):
    def build():
        learned = pe.Learned.from_pretrained(torch.ones(3, 2))
        return nn.ModuleList([pe.LearnedRotary([1.0, 0.3], layout="half", freeze=True), learned])

    holding(build if is_saved else nn.Identity)(transformers.BertConfig()).save_pretrained(tmp_path)
    model = holding(build).from_pretrained(tmp_path)
    assert [name for name, x in model.named_parameters() if x.requires_grad] == [
        "linear.weight",
        "linear.bias",
    ]
    assert model.part[0].freeze and model.part[0].frequencies.tolist() == pytest.approx([1, 0.3])
