import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pe_kernels as pe

pyplot = pytest.importorskip("matplotlib.pyplot")
plot = pe.plot


@pytest.fixture(autouse=True)
def _headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def ladder(dim, base=10000.0):
    return torch.tensor([base ** (-i / dim) for i in range(0, dim, 2)], dtype=torch.float64)


def sinusoids(positions, dim):
    angles = positions.double()[:, None] * ladder(dim)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)


def pixels(figure):
    return torch.tensor(figure.axes[0].images[0].get_array().data)


def lines(axes):
    return {line.get_label(): torch.tensor(line.get_xydata()).T for line in axes.lines}


def assert_within(actual, expected, bound):
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def test_heat_map_has_a_row_per_position():
    figure = plot.heat_map(pe.Sinusoidal(12), 20)
    assert_within(pixels(figure), sinusoids(torch.arange(20), 12), 1e-6)
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("Channel", "Position")


def test_heat_map_at_given_positions():
    positions = torch.tensor([2**24, 0, 5])
    figure = plot.heat_map(pe.Sinusoidal(8), positions)
    assert_within(pixels(figure), sinusoids(positions, 8), 1e-6)
    assert figure.axes[0].get_ylabel() == "Index into positions"


@pytest.mark.parametrize("start", [None, 3, -8, -11])
def test_heat_map_of_rotary_shows_ones_turned(start):
    sin, cos = sinusoids(torch.arange(9), 8).view(9, 4, 2).unbind(-1)
    figure = plot.heat_map(pe.Rotary(8, layout="half", start=start), 9)
    assert_within(pixels(figure), torch.cat((cos - sin, cos + sin), 1), 2e-6)


def test_heat_map_of_a_grid():
    grid = torch.cartesian_prod(torch.arange(2), torch.arange(3))
    figure = plot.heat_map(pe.Axial(pe.Sinusoidal(4), pe.Sinusoidal(6)), grid)
    expected = torch.cat((sinusoids(grid[:, 0], 4), sinusoids(grid[:, 1], 6)), 1)
    assert_within(pixels(figure), expected, 1e-6)


def test_heat_map_of_a_learned_table_shows_all_of_it():
    learned = pe.Learned(7, 5, dtype=torch.bfloat16)
    assert torch.equal(pixels(plot.heat_map(learned)), learned.weight.double())


@pytest.mark.parametrize(
    ("encoding", "norm"), [(pe.Sinusoidal(16), 1), (pe.Rotary(16, layout="interleaved"), 2)]
)
def test_dot_products_are_sums_of_cosines_of_the_distance(encoding, norm):
    distance = torch.arange(11)[:, None] - torch.arange(11)
    expected = norm * (distance[..., None] * ladder(16)).cos().sum(-1)
    figure = plot.dot_products(encoding, 11)
    bound = norm * 16 * 2e-6  # 16 products of two factors, each within 1e-6
    assert_within(pixels(figure), expected, bound)
    ((_, row),) = lines(figure.axes[1]).values()
    assert_within(row, expected[5], bound)


def test_wavelengths():
    config = {"head_dim": 8, "rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 4}}
    encodings = {
        "plain": pe.Sinusoidal(8, base=100),
        "linear": pe.Rotary.from_config(config, layout="half"),
    }
    drawn = lines(plot.wavelengths(encodings).axes[0])
    torch.testing.assert_close(drawn["plain"][1], math.tau / ladder(8, 100.0))
    torch.testing.assert_close(drawn["linear"][1], 4 * math.tau / ladder(8, 100.0))


def test_wavelengths_leave_out_a_pair_that_stands_still():
    figure = plot.wavelengths(pe.Rotary(4, layout="half", frequencies=[-2.0, 0.0]))
    first, second = lines(figure.axes[0])["Rotary"][1]
    assert first == math.pi
    assert second.isnan()


def test_error_is_the_difference_from_float64():
    drawn = lines(plot.error(16).axes[0])
    ends, usual = drawn["float32 recipe"]
    assert ends.tolist() == [2**k for k in range(32)]
    for k, end in enumerate(ends.long().tolist()):
        positions = torch.arange(max(0, end - 63), end + 1)
        exact = sinusoids(positions, 16)
        angles = torch.outer(positions.float(), 1 / 10000 ** (torch.arange(0, 16, 2) / 16))
        table = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
        # Two ways to round a float64 frequency differ by this much once multiplied.
        slack = end * 2.0**-52
        assert_within(usual[k], (table - exact).abs().max(), slack + 2.0**-23)
        ours = (pe.Sinusoidal(16).table(positions) - exact).abs().max()
        assert_within(drawn["pe_kernels"][1, k], ours, slack)
    assert drawn["pe_kernels"][1].max() < 1e-6
    assert usual[-1] > 1


def test_save_all_writes_the_pictures_that_the_docs_show(tmp_path):
    paths = plot.save_all(tmp_path / "new" / "directory")
    assert sorted(paths) == sorted((tmp_path / "new" / "directory").iterdir())
    assert len(paths) == 4
    assert not pyplot.get_fignums()
    docs = Path(__file__).parents[1] / "docs"
    for path in paths:
        assert f"(images/{path.name})" in (docs / "pictures.md").read_text(encoding="utf-8")
        picture = pyplot.imread(path)
        assert picture.shape == pyplot.imread(docs / "images" / path.name).shape
        assert picture.std() > 0.05


AXIAL = pe.Axial(pe.Sinusoidal(2), pe.Sinusoidal(2))


@pytest.mark.parametrize(
    ("function", "arguments", "kind", "message"),
    [
        (plot.heat_map, (pe.Normalized(4),), TypeError, "encoding must be .* got Normalized"),
        (plot.heat_map, (pe.Sinusoidal(4), 0), ValueError, "positions must be .* got 0"),
        (plot.heat_map, (pe.Sinusoidal(4), 2.5), TypeError, "positions must be an int"),
        (plot.heat_map, (pe.Sinusoidal(4), torch.zeros(0)), ValueError, r"got \(0,\)"),
        (plot.heat_map, (pe.Learned(4, 2), 5), IndexError, "positions must be in"),
        (plot.dot_products, (AXIAL,), TypeError, r"positions must be an \(S, 2\) tensor"),
        (plot.dot_products, (AXIAL, torch.arange(3)), ValueError, r"shape \(S, 2\)"),
        (plot.wavelengths, ({},), ValueError, "at least one encoding"),
        (plot.wavelengths, (pe.Learned(4, 2),), TypeError, "encodings must be .* got Learned"),
        (plot.error, (0,), ValueError, "dim must be"),
        (plot.save_all, (None,), TypeError, "directory must be a path"),
        (plot.save_all, (__file__,), NotADirectoryError, "got the file"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(function, arguments, kind, message):
    with pytest.raises(kind, match=message):
        function(*arguments)
    assert not pyplot.get_fignums()


def test_only_plot_needs_matplotlib():
    code = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "import pe_kernels; print('imported'); import pe_kernels.plot"
    )
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "pe_kernels.plot needs matplotlib" in result.stderr.splitlines()[-1]
