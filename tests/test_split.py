"""`split_qkv` and joined streams on every backend, at sizes that random calls do not reach."""

import pytest
import torch

import pe_kernels as pe
from tests.support import backends, oracle
from tests.support.norm_cases import Law
from tests.support.oracle import assert_same_bits
from tests.support.split_cases import parts
from tests.test_norm import leaf, rotary


def check(qkv, heads, grouped, weights, biases, tail=slice(None), **options):
    """Against float64, for the tokens of `tail`. All others have no gradient."""
    length, recipe = qkv.shape[1], rotary(qkv.shape[-1] // (heads[0] + 2 * heads[1]))
    named = dict(zip(("q_bias", "k_bias"), biases, strict=True)) | options
    outputs = pe.split_qkv(qkv, recipe.build(), *weights, heads=heads, grouped=grouped, **named)
    grads = [torch.zeros_like(y, memory_format=torch.contiguous_format) for y in outputs]
    for each in grads:
        each[:, tail].normal_()
    torch.autograd.backward(outputs, grads)
    xs, x_grads = (parts(x[:, tail], heads, grouped) for x in (qkv, qkv.grad))
    law = Law(recipe, torch.arange(length)[tail, None, None], torch.tensor(0), 2, **options)
    for n, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        y, grad = outputs[n][:, tail], grads[n][:, tail]
        law.check(xs[n], weight, y, grad, x_grads[n], weight.grad, bias, bias.grad)
    assert torch.equal(outputs[2][:, tail], xs[2]) and torch.equal(x_grads[2], grads[2][:, tail])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("form", ["shared", "per head", "across heads"])
@pytest.mark.slow_on("triton")
def test_across_tiles_and_chunks(any_device, many_rows_per_thread, few_partial_sums, grouped, form):
    batch, length = {"triton": (1, 11), "cuda": (2, 19)}.get(
        backends.current() if backends.is_simulated() else "", (2, 333)
    )
    qkv, heads = leaf(any_device, batch, length, 32 * 64), (24, 4)
    weights, biases = (
        [leaf(any_device, *[n] * (form != "shared"), 64) for n in heads] for _ in range(2)
    )
    check(qkv, heads, grouped, weights, biases, norm="layer", across_heads=form == "across heads")


@pytest.mark.parametrize(("heads", "width"), [((24, 4), 128), ((96, 2), 128), ((4, 2), 2400)])
@pytest.mark.slow_on("triton")
def test_wide_means(any_device, heads, width):
    qkv = leaf(any_device, 1, 3, (heads[0] + 2 * heads[1]) * width, dtype=torch.bfloat16)
    weights, biases = ([leaf(any_device, n, width) for n in heads] for _ in range(2))
    check(qkv, heads, True, weights, biases, norm="layer", across_heads=width == 128)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_a_tokens_bits_do_not_depend_on_how_it_comes(any_device, grouped, norm):
    """Fused, apart, in streams or alone."""
    qkv, rope = torch.randn(1, 4, 8 * 64, device=any_device), rotary(64).build()
    weight, options = torch.randn(64, device=any_device), {"norm": norm, "seq_dim": 1}

    def split(qkv, offset=40):
        named = {"heads": (4, 2), "grouped": grouped, "offset": offset}
        return [y.contiguous() for y in pe.split_qkv(qkv, rope, weight, **named, **options)]

    whole, (q, k, _) = split(qkv), parts(qkv, (4, 2), grouped)
    apart = pe.norm_rotate(q, k, rope, weight, offset=40, **options)
    list(map(assert_same_bits, apart, whole))
    list(map(assert_same_bits, split(list(qkv.split([1, 3], 1))), whole))
    list(map(assert_same_bits, split(qkv[:, 3:], 43), [y[:, 3:] for y in whole]))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("used", range(3))
def test_the_parts_of_unused_outputs_get_zeros(device, grouped, used):
    qkv, expected = leaf(device, 1, 2, 10 * 8), torch.randn(1, 2, 10 * 8, requires_grad=True)
    y = pe.split_qkv(qkv, None, heads=(6, 2), grouped=grouped)[used]
    grad = torch.randn(y.shape)
    y.backward(grad.to(device))
    parts(expected, (6, 2), grouped)[used].backward(grad)
    assert torch.equal(qkv.grad.cpu(), expected.grad)


def test_gradients_have_the_same_bits_for_any_number_of_threads():
    leaves = [leaf("cpu", 2, 700, 12 * 64), leaf("cpu", 64), leaf("cpu", 64)]
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            y = pe.split_qkv(leaves[0], None, leaves[1], heads=4, norm="layer", k_bias=leaves[2])
            results.append(torch.autograd.grad(y, leaves, y))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        list(map(assert_same_bits, results[0], other))


@pytest.mark.parametrize("norm", [None, "layer"])
def test_backward_keeps_the_projection_only_for_a_norm(device, norm):
    qkv, saved = leaf(device, 1, 3, 48), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        pe.split_qkv(qkv, rotary(8).build(), heads=2, norm=norm)
    assert [x.data_ptr() for x in saved] == [qkv.data_ptr()] * bool(norm)


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_a_projection_past_2_to_the_31_elements(device, grouped):
    backends.needs_room(device)
    qkv = torch.zeros(1, 349600, 48 * 128, dtype=torch.bfloat16, device=device)
    qkv[:, -3:].normal_()
    weights, biases = ([leaf(device, 128) for _ in range(2)] for _ in range(2))
    check(qkv.requires_grad_(), (32, 8), grouped, weights, biases, slice(-3, None), norm="layer")


@pytest.mark.slow
def test_streams_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    length, recipe = 524800, rotary(128)
    image = torch.zeros(1, 1, 32, 128, dtype=torch.bfloat16, device=device).expand(
        -1, length, -1, -1
    )
    text = leaf(device, 1, 3, 32, 128, dtype=torch.bfloat16)
    y = pe.norm_rotate([image, text], None, recipe.build(), seq_dim=1)
    (grad,) = torch.autograd.grad(y, text, y.detach())
    text, y, grad = (x[:, -3:].transpose(1, 2) for x in (text, y, grad))
    Law(recipe, *oracle.counting(3, length)).check(text, None, y, y, grad)
