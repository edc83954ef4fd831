"""Drives Triton's real launchers for one target, without a GPU: python -m ... sm_90 bfloat16"""

import sys

import torch

import pe_kernels as pe
from tests.support import no_gpu_driver


def options(dtype):
    """Between them, every branch of every kernel, forward and backward."""

    def values(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    ids, half = torch.randint(3, (4, 40)), pe.Rotary(32, layout="half")
    offsets, grid = torch.arange(4).int(), torch.rand(40, 2).double()
    mixed = pe.Axial(half, pe.Rotary(6, layout="interleaved", gain=2.0))
    yield pe.embed(ids, values(3, 64), pe.Sinusoidal(64))
    yield pe.embed(ids.int(), values(3, 7), pe.Sinusoidal(7, shift=1), positions=ids.float())
    yield pe.embed(ids, values(3, 64), pe.Learned(50, 64), offset=offsets)
    yield pe.embed(ids[:1, :1], values(1, 1), None)
    yield pe.embed(ids, values(3, 38), mixed, positions=grid, padding_idx=0, encode_padding=False)
    if dtype == torch.bfloat16:  # dropout differs in no way by dtype
        yield pe.embed(ids, values(3, 64), pe.Sinusoidal(64), dropout=0.1).transpose(0, 1) * 2
        yield pe.embed(ids, values(3, 38), mixed, positions=grid, dropout=0.1)
        yield pe.Sinusoidal(7)(values(40, 4, 7).transpose(0, 1), dropout=0.1)
    yield pe.Normalized(9)(values(4, 40, 16))
    yield sum(y.sum() for y in half(values(1, 2, 1, 32), values(1, 1, 1, 32), seq_dim=2))
    yield pe.Rotary(16, layout="interleaved", start=16)(values(4, 40, 48), positions=ids)


def norm_options(dtype):
    """Likewise for norm_rotate."""

    def values(*shape, dtype=dtype, trained=True):
        return torch.randn(shape).to(dtype).requires_grad_(trained)

    def both(width, *arguments, length=40, trained=True, **options):
        q, k = (values(2, length, heads, width, trained=trained) for heads in (3, 1))
        return sum(y.sum() for y in pe.norm_rotate(q, k, *arguments, seq_dim=1, **options))

    half = pe.Rotary(32, layout="half")
    mixed = pe.Axial(half, pe.Rotary(6, layout="interleaved", gain=2.0))
    yield both(32, half, values(32, dtype=torch.float32), values(32, trained=False), length=1)
    if dtype == torch.bfloat16:  # the rest differ in no way by dtype
        grid, offsets = torch.rand(40, 2).double(), torch.arange(2).int()
        yield both(
            38, mixed, values(3, 38), None, positions=grid, offset=offsets, across_heads=True
        )
        yield both(35, pe.Rotary(32, layout="half", start=0), None, values(35), trained=False)
        yield pe.norm_rotate(values(2, 3, 9, 1), None, None, values(3), seq_dim=2)


def angle_options(dtype):
    """Likewise for angles that come as tensors."""

    def values(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    if dtype != torch.bfloat16:  # they differ in no way by dtype
        return
    q, k, z = values(2, 40, 4, 32), values(2, 40, 2, 32), torch.randn(40, 16, dtype=torch.cdouble)
    yield pe.RotaryTable(z.real, z.imag, layout="half")(q, k, seq_dim=1)[0]
    by_head = pe.RotaryTable(*torch.randn(2, 1, 40, 4, 24), layout="interleaved", start=8)
    yield pe.norm_rotate(q, None, by_head, across_heads=True, seq_dim=1)
    mixed = pe.LearnedRotary(torch.randn(2, 2, 12), layout="half", start=8)
    yield sum(y.sum() for y in mixed(q, k, positions=torch.rand(40, 2), seq_dim=1))
    shared = pe.LearnedRotary(torch.randn(16), layout="interleaved")
    yield pe.norm_rotate(q, None, shared, values(32), across_heads=True, seq_dim=1)


def split_options(dtype):
    """Likewise for split_qkv, LayerNorm and streams."""

    def values(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    if dtype != torch.bfloat16:  # they differ in no way by dtype
        return
    qkv, half = values(2, 40, 8 * 32), pe.Rotary(32, layout="half")
    layer = {"heads": (4, 2), "norm": "layer", "grouped": True}
    yield pe.split_qkv(qkv, half, heads=(4, 2), grouped=True)[1]
    yield sum(y.sum() for y in pe.split_qkv(qkv, half, values(32), q_bias=values(32), **layer))
    streams, biases = [qkv, values(2, 1, 8 * 32)], [values(2, 32), None]
    yield sum(
        y.sum() for y in pe.split_qkv(streams, half, k_bias=biases, across_heads=True, **layer)
    )


def sum_options(dtype):
    """Likewise for embed_sum."""

    def values(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    ids, layer_norm = torch.randint(3, (4, 40)), torch.nn.LayerNorm(768)
    terms = [(values(3, 768), ids), values(40, 768), (values(3, 768).float(), ids[0].int())]
    yield pe.embed_sum(*terms, norm=layer_norm, dropout=0.1, dtype=dtype)
    if dtype == torch.bfloat16:  # the rest differ in no way by dtype
        rms_norm = torch.nn.RMSNorm(7, elementwise_affine=False)
        yield pe.embed_sum(
            values(4, 40, 7), encoding=pe.Sinusoidal(7), norm=rms_norm, positions=ids
        )
        yield pe.embed_sum(*[(values(3, 2056), ids)] * 32, encoding=pe.Learned(40, 2056))
        yield pe.embed_sum(values(2, 8192), norm=torch.nn.LayerNorm(8192))


@torch.no_grad()
def in_place(dtype):
    q, k = torch.randn(2, 2, 40, 3, 38).to(dtype)
    mixed = pe.Axial(pe.Rotary(32, layout="half"), pe.Rotary(6, layout="interleaved"))
    place = {"positions": torch.rand(40, 2), "seq_dim": 1, "out": (q, k)}
    mixed(q, k, **place)
    pe.norm_rotate(q, k, mixed, **place)


def extremes():
    """The widest rows, the most channels under one mean, and more ids than our kernels sort."""
    x = torch.empty(1, 2, 65536, dtype=torch.bfloat16)
    pe.Rotary(65536, layout="half")(x)
    pe.Sinusoidal(65536)(x)
    q, weight = (x.new_empty(shape, requires_grad=True) for shape in ((1, 2, 128, 128), 128))
    yield pe.norm_rotate(
        q, None, pe.Rotary(128, layout="half"), weight, across_heads=True, seq_dim=1
    )
    yield pe.norm_rotate(
        q[:, :, :8], None, None, weight, norm="layer", across_heads=True, seq_dim=1
    )
    yield pe.norm_rotate(q.view(1, 8, 2, 2048), None, None, norm="layer", seq_dim=1)
    yield pe.embed(
        torch.zeros(65537, dtype=torch.int64), x.new_empty(3, 8, requires_grad=True), None
    )


def main(target, dtypes):
    with no_gpu_driver.compiling_for(target) as launches:
        for dtype in dtypes:
            for each in (options, norm_options, angle_options, split_options, sum_options):
                for y in each(dtype):
                    y.sum().backward()
        in_place(torch.bfloat16)
        for y in extremes():
            y.sum().backward()
    kernels = {"add_rows", "rotate", "sum_chunks", "finish_rows", "norm_rotate", "sum_partials"}
    kernels |= {"sort_tiles", "merge_tiles", "narrow_ids", "find_starts", "embed_sum"}
    assert {launch.name for launch in launches} == kernels | {"convert_frequencies", "copy_heads"}
    for launch in launches:
        x, y, z = launch.grid
        assert 0 < x < 2**31 and y == z == 1 and launch.threads <= 1024, launch.grid
        # One in which each thread computes a whole tile is several times this size.
        assert len(launch.binary) < 2**19, (launch.name, len(launch.binary))


if __name__ == "__main__":
    main(sys.argv[1], [getattr(torch, name) for name in sys.argv[2:]])
