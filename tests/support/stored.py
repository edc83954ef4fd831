"""What a release stores in tests/stored. `python -m tests.support.stored` writes this one's folder.

Old folders are read with these same functions, so add new ones and leave those that are here.
"""

import copy
import shutil
from pathlib import Path

import torch

import pe_kernels as pe
from benchmarks import gpu_record, results

FOLDER = Path(__file__).parents[1] / "stored"
IDS = torch.tensor([[0, 3, 4, 1]])


def build():
    """One of each module of 0.1.0."""
    rope = pe.Rotary(4, layout="interleaved")
    return torch.nn.ModuleDict(
        {
            "learned": pe.Embedding(5, 8, pe.Learned(9, 8), scale=2.0, padding_idx=0),
            "sinusoidal": pe.Embedding(
                5, 8, pe.Sinusoidal(8, layout="half", shift=1, cos_first=True)
            ),
            "rotary": pe.Rotary(4, layout="half", frequencies=[1, -0.3], gain=1.5, start=-4),
            "axial": pe.Axial(rope, rope, axes=(1, 0)),
            "normalized": pe.Normalized(7),
            "alibi": pe.ALiBi(3),
            "relative": pe.RelativeBias(3, num_buckets=8, max_distance=20, bidirectional=False),
        }
    )


def run(model):
    x = model["learned"](IDS, offset=2) + model["sinusoidal"](IDS, offset=2**30)
    x = model["axial"](model["rotary"](x, offset=77), positions=pe.positions.grid(2, 2))
    biases = model["alibi"](2, 30, offset=28) + model["relative"](2, 30, offset=28)
    return [model["normalized"](x).detach(), biases.detach()]


class Layer(torch.nn.Module):
    """What 0.2.0 added: Encoded, dropout, a module's seq_dim, norm_rotate, out and move."""

    def __init__(self):
        super().__init__()
        lookup = torch.nn.Embedding(5, 16, padding_idx=0)
        self.encoded = pe.Encoded(lookup, pe.Learned(9, 16), scale=2.0, dropout=0.25)
        self.dropping = pe.Embedding(5, 16, pe.Sinusoidal(16), dropout=0.5, seq_dim=0)
        self.rope = pe.Rotary(8, layout="half", base=50.0, gain=1.5, seq_dim=1)
        self.weight = torch.nn.Parameter(torch.rand(2, 8))

    def forward(self, ids):
        q, k = self.encoded(ids).view(1, 4, 2, 8), self.dropping(ids, offset=9).view(1, 4, 2, 8)
        options = {"weight_offset": 1.0, "across_heads": True, "offset": 2**30}
        q, k = pe.norm_rotate(q, k, self.rope, self.weight, None, **options)
        kept = k.detach().clone()
        kept = self.rope.move(kept, offset=-7, out=kept)
        return q + k + pe.norm_rotate(kept, None, self.rope, out=kept)


class Attention(torch.nn.Module):
    """What 0.3.0 added: split_qkv, LayerNorm, biases, streams, RotaryTable and LearnedRotary."""

    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Embedding(5, (4 + 2 + 2) * 8)
        self.rope = pe.LearnedRotary(torch.rand(2, 3), layout="interleaved", start=2, gain=1.5)
        self.weight, self.bias = (torch.nn.Parameter(torch.rand(8)) for _ in range(2))
        self.register_buffer("cos", torch.rand(8, 4))
        self.register_buffer("sin", torch.rand(8, 4))

    def forward(self, ids):
        qkv, table = self.qkv(ids), pe.RotaryTable(self.cos, self.sin, layout="half")
        options = {"norm": "layer", "k_bias": self.bias, "grouped": True, "offset": 3}
        q, k, _ = pe.split_qkv(qkv, self.rope, self.weight, heads=(4, 2), **options)
        q, k = pe.norm_rotate([q, 2 - q], [k, 2 - k], table, [None, self.weight], seq_dim=1)
        joined = pe.split_qkv([qkv, 2 - qkv], table, heads=(4, 2))
        return torch.cat((q, k, *joined), 2)


class Encoder(torch.nn.Module):
    """What 0.4.0 added: embed_sum and relative_attention."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(5, 16, padding_idx=0), pe.Learned(9, 16)
        self.norm, self.dropout = torch.nn.LayerNorm(16), torch.nn.Dropout(0.25)
        self.shared = torch.nn.Parameter(torch.rand(16))
        self.alibi, self.relative = pe.ALiBi(2), pe.RelativeBias(2, num_buckets=8, max_distance=20)

    def forward(self, ids):
        modules = {"encoding": self.places, "norm": self.norm, "dropout": self.dropout}
        x = pe.embed_sum((self.words, ids), self.shared, **modules, scale=2.0, offset=3)
        x = x.view(1, 4, 2, 8).transpose(1, 2)
        x = pe.relative_attention(x, x, x, self.relative, attn_mask=ids > 0, dropout_p=0.25)
        return pe.relative_attention(x[:, :, 1:], x, x, self.alibi, is_causal=True, offset=1)


class Rotation(torch.nn.Module):
    """Takes a RotaryTable, so that its program names that type."""

    def forward(self, table, x):
        return table(x)


def run_layer(layer):
    """Its output and gradients, in training mode."""
    torch.manual_seed(0)
    y = layer(IDS)
    weights = dict(layer.named_parameters())
    gradients = torch.autograd.grad(y.sin().sum(), list(weights.values()))
    return {"output": y.detach(), **dict(zip(weights, gradients, strict=True))}


def patched_models():
    """With 0.1.0's, they hold every role. The expected outputs are the stock models'."""
    from tests.hf import tiny, tiny_vision

    small = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    models = {
        family: (tiny.decoder(family, **small), {"input_ids": tiny.ids()})
        for family in ("qwen3", "gemma3_text", "olmo2")
    }
    head = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1}
    grids = {
        "flux": head | {"axes_dims_rope": (2, 4, 6)},
        "flux2": head | {"axes_dims_rope": (2, 4, 4, 2)},
        "wan": head,
        "qwen_image": head | {"axes_dims_rope": (2, 4, 6)},
        "qwen2_vl": {"embed_dim": 16, "num_heads": 2, "depth": 1},
        "dinov3": {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
    }
    for family, sizes in grids.items():
        models[family] = tiny_vision.build(getattr(tiny_vision, family), **sizes)
    for name, (stock, inputs) in models.items():
        model = copy.deepcopy(stock)
        yield name, (model, pe.hf.patch(model), inputs, tiny_vision.output(stock, inputs))


def patched_sinusoid_models():
    """With the stock models' outputs."""
    from tests.hf import tiny

    inputs = {"input_ids": tiny.ids(), "decoder_input_ids": tiny.ids()}
    for family in ("marian", "m2m_100"):
        stock = tiny.seq2seq(family, d_model=8, max_position_embeddings=16)
        model = copy.deepcopy(stock)
        yield family, (model, pe.hf.patch(model), inputs, tiny.output(stock, **inputs))


def patched_t5():
    """On enough tokens for the patch to act, with the stock model's output."""
    from tests.hf import tiny
    from tests.support import tiny_t5

    stock, inputs = tiny_t5.model("t5").eval(), tiny_t5.inputs("t5", 512, 3)
    model = copy.deepcopy(stock)
    return model, pe.hf.patch(model), inputs, tiny.output(stock, **inputs)


def save_program(module, path, inputs=(IDS,)):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of whoever stored it
    torch.export.save(program, path)


def write(folder):
    folder.mkdir()  # a folder that is there is never written again
    torch.manual_seed(0)
    model, x = build(), torch.randn(3, 8)
    table = pe.RotaryTable(*torch.randn(2, 3, 4), layout="interleaved", dim=4, start=-4)
    files = {
        "module": model,
        "state_dict": model.state_dict(),
        "results": run(model),
        "table": (table, x, table(x)),
        "patched": dict([*patched_models(), *patched_sinusoid_models()], t5=patched_t5()),
    }
    for name, layer in {"layer": Layer(), "attention": Attention(), "encoder": Encoder()}.items():
        files[name] = layer
        files[f"{name}_state_dict"] = layer.state_dict()
        files[f"{name}_graph"] = torch.fx.symbolic_trace(layer)
        files[f"{name}_results"] = run_layer(layer)
        save_program(layer, folder / f"{name}.pt2")
    for name, value in files.items():
        torch.save(value, folder / f"{name}.pt")
    save_program(model["sinusoidal"], folder / "program.pt2")
    save_program(Rotation(), folder / "table.pt2", (table, x))
    first_row = results.load(results.DIRECTORY / "cpu.json")["rows"][:1]
    results.save(folder / "benchmark.json", torch.device("cpu"), first_row)
    shutil.copy(gpu_record.SAVED, folder)


if __name__ == "__main__":
    from tests.support import stored  # or pickle would look for `Layer` in `__main__`

    stored.write(FOLDER / pe.__version__)
