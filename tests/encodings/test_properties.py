"""The properties that people choose these encodings for.

Bounds follow from the contract: each sine and cosine is within ``EPSILON`` of the truth.
"""

import mpmath
import pytest
import torch

import pe_kernels as pe

EPSILON, DIM = 1e-6, 16
STARTS = [0, 1, 77, 2**17 + 3, 2**24 + 1, 2**31 - 5000]


def waves(distance):
    """The exact cosine and sine of ``distance`` times each float64 frequency."""
    with mpmath.workdps(40):
        angles = [distance * mpmath.mpf(10000.0 ** (-2 * i / DIM)) for i in range(DIM // 2)]
        return [(float(mpmath.cos(each)), float(mpmath.sin(each))) for each in angles]


def table(positions, device):
    return pe.Sinusoidal(DIM).table(torch.tensor(positions, device=device)).cpu().double()


@pytest.mark.parametrize("shift", [1, 7, -300, 4096])
def test_a_shift_is_one_linear_map_at_every_position(shift, device):
    blocks = [torch.tensor([[c, -s], [s, c]], dtype=torch.float64) for c, s in waves(shift)]
    mapped = table(STARTS, device) @ torch.block_diag(*blocks)
    shifted = table([p + shift for p in STARTS], device)
    torch.testing.assert_close(mapped, shifted, rtol=0, atol=(1 + 2**0.5) * EPSILON)


@pytest.mark.parametrize("distance", [0, 1, 50, 4096])
def test_dot_products_are_symmetric_and_depend_on_distance_alone(distance, device):
    expected = sum(cos for cos, _ in waves(distance))
    for signed in (distance, -distance):
        dots = (table(STARTS, device) * table([p + signed for p in STARTS], device)).sum(-1)
        assert (dots - expected).abs().max() <= 2 * DIM * EPSILON


ROTATIONS = {
    "half": pe.Rotary(DIM, layout="half"),
    "interleaved": pe.Rotary(DIM, layout="interleaved", base=500_000.0),
    "partial": pe.Rotary(DIM // 2, layout="half", start=0),
    "axial": pe.Axial(*[pe.Rotary(DIM // 2, layout="interleaved")] * 2),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary_scores_survive_a_shift_by_2_to_the_30(name, device):
    q, k = torch.nn.functional.normalize(torch.randn(2, 6, DIM), dim=-1).to(device)
    positions = torch.randint(1000, (6, 2) if name == "axial" else (6,), device=device)

    def scores(q_offset, k_offset):
        turned_q = ROTATIONS[name](q, positions=positions, offset=q_offset)
        turned_k = ROTATIONS[name](k, positions=positions, offset=k_offset)
        return turned_q.double() @ turned_k.double().T

    # Four rotations of unit vectors, each off by at most sqrt(2) EPSILON and a rounding.
    torch.testing.assert_close(scores(2**30, 2**30), scores(0, 0), rtol=0, atol=7 * EPSILON)
    assert (scores(2**30 + 1, 2**30) - scores(0, 0)).abs().max() > 0.01
