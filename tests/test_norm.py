"""`norm_rotate` on every backend: its law, its contract, and real models' own code."""

import importlib
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import pe_kernels as pe
from tests.support import backends, oracle, watching
from tests.support.norm_cases import Law
from tests.support.oracle import DTYPES, Part, Recipe, assert_same_bits


def rotary(width, layout="half", **options):
    return Recipe("rotary", width, (Part(options.pop("dim", width), layout, options),))


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def check_all(recipe, inputs, weights, offset=2**30, **options):
    """Values and all gradients of `(B, H, S, D)` input, against float64."""
    q, k, q_weight, k_weight = *[*inputs, None][:2], *[*weights, None][:2]
    outputs = pe.norm_rotate(
        q, k, recipe.build(), q_weight, k_weight, offset=offset, seq_dim=2, **options
    )
    outputs = [outputs] if k is None else outputs
    grads = [torch.randn_like(y) for y in outputs]
    found = torch.autograd.grad(outputs, [*inputs, *weights], grads)
    law = Law(recipe, *oracle.counting(q.shape[2], offset), heads=1, **options)
    for n, (x, weight) in enumerate(zip(inputs, weights, strict=True)):
        assert found[len(inputs) + n].dtype == weight.dtype
        law.check(x, weight, outputs[n], grads[n], found[n], found[len(inputs) + n])


@pytest.mark.parametrize("width", [64, 72, 80, 96, 128, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_head_widths(any_device, width, dtype):
    if backends.is_interpreted() and dtype != DTYPES[width // 8 % 3]:
        pytest.skip("too slow to interpret: each width meets one dtype")
    inputs = [leaf(any_device, 1, heads, 3, width, dtype=dtype) for heads in (2, 1)]
    weights = [leaf(any_device, width, dtype=each) for each in (torch.float32, dtype)]
    check_all(rotary(width, "interleaved" if width % 32 else "half"), inputs, weights)


@pytest.mark.parametrize(
    ("heads", "width", "across_heads"),
    [(64, 128, True), (128, 128, True), (5, 72, True), (1, 8192, True), (2, 1200, False)],
)
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.float32, marks=pytest.mark.slow_on("triton")), torch.bfloat16],
    ids=str,
)
def test_wide_means(any_device, heads, width, across_heads, dtype):
    length = 2 if backends.is_interpreted() else 11
    inputs = [leaf(any_device, 1, count, length, width, dtype=dtype) for count in (heads, 1)]
    weights = [leaf(any_device, heads * width), leaf(any_device, width, dtype=dtype)]
    if not across_heads and dtype == torch.float32:
        weights[0] = leaf(any_device, width)
    check_all(rotary(width), inputs, weights, offset=7, across_heads=across_heads)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["shared", "per head", "across heads"])
def test_across_tiles_and_chunks(
    any_device, many_rows_per_thread, few_partial_sums, transposed, form
):
    batch, heads, length = {"triton": (1, 3, 19), "cuda": (2, 11, 37)}.get(
        backends.current() if backends.is_simulated() else "", (2, 19, 333)
    )
    inputs = [leaf(any_device, batch, length, n, 64).transpose(1, 2) for n in (heads, 2)]
    inputs = [x if transposed else x.contiguous() for x in inputs]
    weights = [leaf(any_device, *(() if form == "shared" else x.shape[1:2]), 64) for x in inputs]
    check_all(rotary(64), inputs, weights, offset=5, across_heads=form == "across heads")


@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [rotary(128), rotary(80, "interleaved", dim=32, start=0), rotary(72, "interleaved")],
    ids=["whole", "partial", "ragged"],
)
def test_a_tokens_bits_depend_on_nothing_else(
    any_device, many_rows_per_thread, recipe, across_heads
):
    """Decoding, another memory order and unaligned rows all match prefill."""
    length, rope, width = 3 if backends.is_interpreted() else 21, recipe.build(), recipe.width
    x = torch.randn(2, 3, length, width, device=any_device)
    weight = torch.randn(width, device=any_device)

    def run(x, **place):
        return pe.norm_rotate(x, None, rope, weight, across_heads=across_heads, seq_dim=2, **place)

    prefill = run(x, offset=40)
    assert_same_bits(run(x[1:, :, -1:], offset=39 + length), prefill[1:, :, -1:])
    shifted = x.new_empty(2, length, 3, width + 1)[..., 1:].transpose(1, 2).copy_(x)
    positions = torch.arange(40, 40 + length, device=any_device).expand(2, -1).contiguous()
    assert_same_bits(run(shifted, positions=positions).contiguous(), prefill)


@pytest.mark.parametrize("across_heads", [False, True])
def test_gradients_have_the_same_bits_for_any_number_of_threads(across_heads):
    q, weight, grad = leaf("cpu", 2, 700, 6, 64), leaf("cpu", 64), torch.randn(2, 700, 6, 64)
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            y = pe.norm_rotate(q, None, None, weight, across_heads=across_heads, seq_dim=1)
            results.append([y, *torch.autograd.grad(y, (q, weight), grad)])
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        list(map(assert_same_bits, results[0], other))


def test_a_weights_gradient_is_summed_in_float32(device):
    """A bfloat16 sum of ones stops at 256."""
    x = torch.ones(1 if backends.is_interpreted() else 8, 1024, 8, device=device).bfloat16()
    weight = torch.ones(8, device=device).bfloat16().requires_grad_()
    pe.norm_rotate(x, None, None, weight).sum().backward()
    assert weight.grad.tolist() == [len(x) * 1024] * 8


@pytest.mark.parametrize("eps", [1e-6, 0.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_head_of_zeros(device, dtype, eps):
    x, weight = torch.zeros(2, 16, device=device, dtype=dtype), leaf(device, 16)
    x[1] = 2
    y = pe.norm_rotate(x.requires_grad_(), None, rotary(16).build(), weight, eps=eps)
    grads = torch.autograd.grad(y, (x, weight), torch.ones_like(y))
    assert not y[0].any() and y[1].all() and all(each.isfinite().all() for each in grads)


def test_squares_do_not_overflow_or_vanish_in_float16(device):
    x = torch.tensor([[60000.0], [1e-4]], device=device).half().expand(2, 16)
    assert pe.norm_rotate(x, None, None, eps=0.0).eq(1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_stays_under_its_own_mean(device, dtype):
    x, rope = torch.ones(1, 2, 2, 16, device=device, dtype=dtype), rotary(16).build()
    x[0, 1, 0, 3] = math.nan
    for across_heads, spoiled in ((False, [[0, 0], [16, 0]]), (True, [[16, 0], [16, 0]])):
        y = pe.norm_rotate(x, None, rope, across_heads=across_heads, seq_dim=2)
        assert y[0].isnan().sum(-1).tolist() == spoiled
    payload = torch.full((16,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)
    assert pe.norm_rotate(x[:, 0], None, None, payload).isnan().all()


@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("width", [64, 72, 1200])
def test_a_large_mean_does_no_harm_to_layer_norm(any_device, width, across_heads):
    """The law's bound grows with the spread of a row, and not with its mean."""
    x, recipe = (torch.randn(1, 2, 2, width) + 1e6).to(any_device).requires_grad_(), rotary(width)
    options = {"norm": "layer", "across_heads": across_heads}
    y, grad = pe.norm_rotate(x, None, recipe.build(), seq_dim=2, **options), torch.randn_like(x)
    law = Law(recipe, *oracle.counting(2), heads=1, **options)
    law.check(x, None, y, grad, *torch.autograd.grad(y, x, grad))


def test_without_an_encoding_k_may_be_longer(device):
    q, k = leaf(device, 1, 2, 3, 8), leaf(device, 2, 5, 1, 8)
    weights, law = [leaf(device, 8), leaf(device, 8)], Law(Recipe("none", 8), *oracle.counting(1))
    outputs = pe.norm_rotate(q, k, None, *weights)
    torch.autograd.backward(outputs, [y.detach() for y in outputs])
    for x, weight, y in zip((q, k), weights, outputs, strict=True):
        law.check(x, weight, y, y, x.grad, weight.grad)


def test_packed_input(device):
    q, k, recipe = leaf(device, 5, 3, 16), leaf(device, 5, 1, 16), rotary(16)
    positions = pe.positions.packed(torch.tensor([0, 2, 5], device=device), 5)
    law = Law(recipe, torch.tensor([0, 1, 0, 1, 2]).view(5, 1, 1), torch.tensor(0))
    outputs = pe.norm_rotate(q, k, recipe.build(), positions=positions, seq_dim=0)
    for x, y in zip((q, k), outputs, strict=True):
        law.check(x, None, y)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_input(device, shape):
    q, k = leaf(device, *shape, 8), leaf(device, shape[0], 1, shape[2], 8)
    weights = leaf(device, shape[1], 8), leaf(device, 8)
    outputs = pe.norm_rotate(q, k, rotary(8).build(), *weights, across_heads=True, seq_dim=2)
    assert [y.shape for y in outputs] == [q.shape, k.shape]
    sum(y.sum() for y in outputs).backward()
    assert not weights[0].grad.any() and bool(weights[1].grad.any()) == bool(k.numel())


def test_slices_of_a_projection_are_not_copied_or_written(device):
    fused, rope = leaf(device, 1, 3, 6 * 16), rotary(16).build()
    q, k, _ = fused.unflatten(-1, (6, 16)).transpose(1, 2).split((3, 1, 2), 1)
    weights, grads = (
        [leaf(device, 16), leaf(device, 16)],
        [torch.randn_like(q), torch.randn_like(k)],
    )
    before = [x.detach().clone() for x in (fused, *weights, *grads)]

    def step():
        outputs = pe.norm_rotate(q, k, rope, *weights, seq_dim=2)
        torch.autograd.grad(outputs, [q, k, *weights], grads)
        return outputs

    step()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        outputs = step()
    assert all(y.transpose(1, 2).is_contiguous() for y in outputs)
    assert all(map(torch.equal, (fused, *weights, *grads), before))
    if backends.current() != "reference":
        ops = {event.name for event in profiler.events() if event.name.startswith("aten::")}
        assert ops <= {"aten::empty_strided", "aten::new_empty", "aten::empty"}


@pytest.mark.parametrize("k_is_frozen", [False, True])
def test_backward_keeps_only_the_inputs(device, k_is_frozen):
    q, k = (leaf(device, 1, heads, 3, 16, dtype=torch.bfloat16) for heads in (2, 1))
    q_weight, k_weight, saved = leaf(device, 16), leaf(device, 16), []
    positions = torch.arange(3, device=device)
    kept = [q, q_weight, positions] + ([] if k_is_frozen else [k, k_weight])
    if k_is_frozen:
        k, k_weight = k.detach(), k_weight.detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y, _ = pe.norm_rotate(
            q, k, rotary(16).build(), q_weight, k_weight, positions=positions, seq_dim=2
        )
    assert sorted(x.data_ptr() for x in saved) == sorted(x.data_ptr() for x in kept)
    assert "1e-06" in repr(vars(y.grad_fn)) and "tensor" not in repr(vars(y.grad_fn))


@pytest.mark.parametrize("shape", [(1, 2**16, 2, 16), (2**17, 1, 16), (2**16, 2, 16)])
@pytest.mark.parametrize("seq_dim", [None, -2])
def test_backwards_scratch_does_not_grow_with_the_tokens(shape, seq_dim):
    """Here the dim that a kernel takes for heads is the long one."""
    x, weight, grad = leaf("cpu", *shape), leaf("cpu", 16), torch.randn(shape)
    y = pe.norm_rotate(x, None, None, weight, seq_dim=seq_dim)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        found = torch.autograd.grad(y, (x, weight), grad)
    scratch = sum(watching.allocations(profiler)) - x.nbytes - weight.nbytes
    assert 0 < scratch <= x.nbytes / 64
    Law(Recipe("none", 16), *oracle.counting(1)).check(x, weight, y, grad, *found)


MODELS = {
    "qwen3": ("Qwen3RMSNorm", {}),
    "gemma3": ("Gemma3RMSNorm", {"weight_offset": 1.0}),
    "olmo2": ("Olmo2RMSNorm", {"across_heads": True}),
}


@pytest.mark.parametrize("family", MODELS)
def test_against_the_attention_of_transformers(device, family, monkeypatch):
    """From the projections' outputs to what attention gets, with the model's own code between."""
    tiny = importlib.import_module("tests.hf.tiny")
    name = "gemma3_text" if family == "gemma3" else family
    model = tiny.decoder(name, attn_implementation="eager").model
    attention, (norm, options), seen = model.layers[0].self_attn, MODELS[family], {}
    assert type(attention.q_norm).__name__ == norm
    weights = [torch.nn.init.normal_(each.weight) for each in (attention.q_norm, attention.k_norm)]
    for each in (attention.q_proj, attention.k_proj):
        each.register_forward_hook(lambda module, args, output: seen.update({module: output}))
    code = importlib.import_module(type(attention).__module__)
    stock = code.eager_attention_forward

    def attend(module, q, k, *rest, **named):
        seen.setdefault("turned", (q, k))
        return stock(module, q, k, *rest, **named)

    monkeypatch.setattr(code, "eager_attention_forward", attend)
    model(tiny.ids(1, 4))
    projected, expected = [seen[attention.q_proj], seen[attention.k_proj]], seen["turned"]
    grads = [torch.randn_like(y) for y in expected]

    layer_type = {"layer_type": model.config.layer_types[0]} if family == "gemma3" else {}
    rope = pe.Rotary.from_config(model.config, layout="half", **layer_type)
    leaves = [x.detach().to(device).requires_grad_() for x in (*projected, *weights)]
    q, k = (x.unflatten(-1, (-1, 16)).transpose(1, 2) for x in leaves[:2])
    eps = model.config.rms_norm_eps
    outputs = pe.norm_rotate(q, k, rope, *leaves[2:], eps=eps, seq_dim=2, **options)
    ours = torch.autograd.grad(outputs, leaves, [each.to(device) for each in grads])
    theirs = torch.autograd.grad(expected, [*projected, *weights], grads)
    torch.testing.assert_close([x.cpu() for x in (*outputs, *ours)], [*expected, *theirs])


@pytest.mark.slow
@pytest.mark.parametrize("across_heads", [False, True])
def test_past_2_to_the_31_elements(device, across_heads):
    backends.needs_room(device)
    recipe, length = rotary(128), 524800
    x = torch.zeros(1, length, 32, 128, dtype=torch.bfloat16, device=device)
    x[:, -3:].normal_()
    weight = leaf(device, 128)
    y = pe.norm_rotate(
        x.requires_grad_(), None, recipe.build(), weight, across_heads=across_heads, seq_dim=1
    )
    x_grad, weight_grad = torch.autograd.grad(y, (x, weight), x.detach())
    x, y, x_grad = (each[:, -3:].transpose(1, 2) for each in (x, y, x_grad))
    law = Law(recipe, *oracle.counting(3, length - 3), heads=1, across_heads=across_heads)
    law.check(x, weight, y, x, x_grad, weight_grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_eps_of_a_default_rms_norm(dtype):
    norm = torch.nn.RMSNorm(8, dtype=dtype)
    q = torch.randn(3, 8, dtype=dtype) * (1e-8 if dtype == torch.float64 else 3e-4)
    for run in (pe.norm_rotate, torch.compile(pe.norm_rotate, fullgraph=True, backend="eager")):
        torch.testing.assert_close(run(q, None, None, norm.weight, eps=norm.eps), norm(q))


def test_the_default_eps_of_layer_norm():
    q = torch.randn(3, 8) * 3e-3
    found = pe.norm_rotate(q, None, None, norm="layer", eps=None)
    torch.testing.assert_close(found, torch.nn.functional.layer_norm(q, [8]))
