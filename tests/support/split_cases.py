"""`split_qkv`, and lists of streams, against float64 over random calls."""

import dataclasses

import torch

import pe_kernels as pe
from tests.support import angle_cases, draws, norm_cases
from tests.support.oracle import DTYPES, Recipe, assert_rounded, assert_same_bits


def parts(qkv, heads, grouped):
    """q, k and v, as a model's own code takes them apart."""
    (queries, keys), tokens = heads, qkv.shape[:-1]
    width = qkv.shape[-1] // (queries + 2 * keys)
    if not grouped:
        return qkv.reshape(*tokens, queries + 2 * keys, width).split([queries, keys, keys], -2)
    groups = qkv.reshape(*tokens, keys, queries // keys + 2, width)
    return [x.flatten(-3, -2) for x in groups.split([queries // keys, 1, 1], -2)]


def draw_encoding(rng, tokens, seq, heads, device):
    """With its law for a stream's span of tokens, its width, and the call's positions."""
    kind, rank = rng.choice(["fixed", "fixed", "fixed", "table", "learned"]), len(tokens)

    def cut(x, span):
        return x if x.dim() <= seq or x.shape[seq] != tokens[seq] else x.narrow(seq, *span)

    if kind == "table":
        span, width, start = angle_cases.draw_span(rng)
        by_row = rank > 1 and rng.random() < 0.5
        dims = sorted((int(seq == 0), seq)) if by_row else [seq]
        spread = [size if dim in dims else 1 for dim, size in enumerate(tokens)]
        shape = [*spread, 1] if rng.random() < 0.4 else [tokens[dim] for dim in dims]
        entries = rng.choice([span.dim, span.dim // 2])
        tables = angle_cases.draw_table(rng, [*shape, entries], device)
        table = pe.RotaryTable(*tables, layout=span.layout, dim=span.dim, start=start)

        def law(part):
            own = (cut(x.reshape(*spread, 1, entries), part) for x in tables)
            return angle_cases.Table(span, *own), torch.tensor(0), torch.tensor(1)

        return table, law, width, {}
    if kind == "fixed":
        recipe = rule = draws.draw_recipe(rng, ["rotary"] * 5 + ["none"])
        encoding, width = recipe.build(), recipe.width
    else:
        (span, width, start), axes = angle_cases.draw_span(rng), rng.choice([None, None, 2])
        own = rng.choice([1, heads[1]]) if heads[0] % heads[1] == 0 else 1
        values = torch.randn(*([axes] if axes else []), own, span.dim // 2)
        encoding = pe.LearnedRotary(values, layout=span.layout, start=start).to(device)
        recipe = Recipe("rotary", width, axial=axes and (axes - 1,))
        rule = angle_cases.Learned(span, draws.exact(values), rank)
    place, positions, offsets = draws.draw_positions(rng, recipe, tokens, seq, device, False)
    offsets = offsets.unsqueeze(-1) if offsets.dim() else offsets
    return encoding, lambda part: (rule, cut(positions.unsqueeze(-2), part), offsets), width, place


def check(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    is_fused, grouped, dtype = rng.random() < 0.7, rng.random() < 0.5, rng.choice(DTYPES)
    tokens, seq = draws.draw_tokens(rng, rng.choice([1, 2, 2, 2, 2, 3]) if is_fused else 2)
    keys, rank = rng.choice([1, 2, 2, 3]), len(tokens)
    heads = (keys * rng.choice([1, 2, 3, 7]) if grouped else rng.choice([1, 2, 5, 18]), keys)
    encoding, law_of, width, place = draw_encoding(rng, tokens, seq, heads, device)
    count = rng.choice([1, 1, 2, 3] if is_fused else [2, 2, 3])
    edges = [0, *sorted(rng.randint(0, tokens[seq]) for _ in range(count - 1)), tokens[seq]]
    spans = [(edges[n], edges[n + 1] - edges[n]) for n in range(count)]
    norm = rng.choice(["rms", "layer", None] if is_fused or encoding else ["rms", "layer"])
    options = {"norm": norm, "across_heads": bool(norm) and rng.random() < 0.3}
    options["weight_offset"] = rng.choice([0.0, 0.0, 1.0])

    inputs, weights, biases = [], [], []
    for _, length in spans:
        own = [*tokens[:seq], length, *tokens[seq + 1 :]]
        shapes = [[*own, each, width] for each in heads]
        sizes = [[*own, (heads[0] + 2 * keys) * width]] if is_fused else shapes
        inputs.append([draws.draw_values(rng, size, dtype, device) for size in sizes])
        weights.append(
            [norm and norm_cases.draw_weight(rng, x, rank, dtype, device) for x in shapes]
        )
        biases.append(
            norm_cases.draw_biases(rng, shapes, rank, dtype, device) if norm else [None] * 2
        )
    for each in (x for stream in inputs + weights + biases for x in stream if x is not None):
        each.requires_grad_(rng.random() < 0.8)

    def listed(streams):
        return [list(x) if count > 1 else x[0] for x in zip(*streams, strict=True)]

    named = options | place | norm_cases.named_biases(listed(biases))
    if is_fused:
        named |= {"heads": heads, "grouped": grouped, "seq_dim": rng.choice([seq, seq - rank - 1])}
        outputs = pe.split_qkv(*listed(inputs), encoding, *listed(weights), **named)
    else:
        # If the batch is first, the heads may come before the sequence.
        dims = (
            (1, 2)
            if seq == 1 and not isinstance(encoding, pe.RotaryTable) and rng.random() < 0.5
            else (0, 0)
        )
        q, k = ([x.transpose(*dims) for x in each] for each in listed(inputs))
        outputs = pe.norm_rotate(q, k, encoding, *listed(weights), seq_dim=dims[1] or seq, **named)
        outputs = [y.transpose(*dims) for y in outputs]
    grads = [
        draws.draw_values(rng, y.shape, dtype, device)
        if y.requires_grad and rng.random() < 0.8
        else None
        for y in outputs
    ]
    used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
    if used:
        torch.autograd.backward(*zip(*used, strict=True))

    is_trained, total, size = isinstance(encoding, pe.LearnedRotary), 0, 0
    for span, given, *parameters in zip(spans, inputs, weights, biases, strict=True):
        law = dataclasses.replace(norm_cases.Law(*law_of(span), rank), **options)
        xs, x_grads = given, [x.grad for x in given]
        own_grads = [None if grad is None else grad.narrow(seq, *span) for grad in grads]
        if is_fused:
            assert (given[0].grad is not None) == (given[0].requires_grad and bool(used))
            xs = parts(given[0], heads, grouped)
            x_grads = [None] * 3 if given[0].grad is None else parts(given[0].grad, heads, grouped)
            assert_same_bits(outputs[2].narrow(seq, *span), xs[2])
            for n, (found, grad) in enumerate(zip(x_grads, own_grads, strict=True)):
                assert found is None or grad is not None or not found.any()
                assert n < 2 or found is None or grad is None or torch.equal(found, grad)
        for n, (weight, bias) in enumerate(zip(*parameters, strict=True)):
            for each in (weight, bias, *[xs[n]] * (not is_fused)):
                assert each is None or (each.grad is not None) == (
                    each.requires_grad and grads[n] is not None
                )
            y = outputs[n].narrow(seq, *span)
            part = angle_cases.check_one(
                law, xs[n], weight, bias, y, own_grads[n], x_grads[n], is_trained
            )
            total, size = total + part[0], size + part[1]
    if is_trained and any(each is not None for each in grads[:2]):
        assert_rounded(encoding.frequencies.grad, total, size)
