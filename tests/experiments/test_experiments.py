import json

from mxinit import cli
from mxinit.experiments import layer_values, small_weights, symmetry, variance_law
from mxinit.experiments.flower import descend, flower

import numpy as np
import pytest


def quiet(steps):
    pass


def test_the_flower_data():
    points, classes, _ = flower()
    np.testing.assert_allclose(points[0], [1.20444229, 3.57611415], atol=1e-8)
    assert points.sum() == pytest.approx(10.0879832774, abs=1e-9)
    assert classes.mean() == 0.5


@pytest.mark.parametrize(
    ("init", "derivative", "published"),
    [
        ("normal-0.01", "reference", [0.693112517, 0.692959944]),
        ("xavier", "reference", [0.708813543, 0.619681302]),
        ("normal-0.01", "exact", [0.693112517, 0.690763187]),
        ("xavier", "exact", [0.708813543, 0.589810471]),
    ],
)
def test_the_first_10000_steps(init, derivative, published):
    losses = descend(small_weights.published_net(init, derivative), 0.001, 10_001, 10_000, quiet)
    np.testing.assert_allclose(losses, published, atol=1e-7)


def test_fresh_xavier_draws_get_ahead_of_small_ones():
    def halfway(init):
        return np.median(
            [small_weights.brief_run(init, seed, quiet)["loss"][50] for seed in range(3)]
        )

    assert halfway("xavier") < halfway("normal-0.01") - 0.1


@pytest.mark.parametrize(
    ("key", "first", "last"),
    [
        ("sigmoid-normal-1", 0.459, (0.42, 0.45)),
        ("sigmoid-normal-0.01", 0.025, (0.010, 0.015)),
        ("sigmoid-xavier", 0.208, (0.10, 0.14)),
        ("relu-normal-0.01", 0.059, (1e-6, 2e-6)),
        ("relu-xavier", 0.585, (0.10, 0.22)),
        ("relu-kaiming", 0.827, (0.54, 1.22)),
    ],
)
def test_histogram_statistics(key, first, last):
    layers = layer_values.measure_case(key)
    assert len(layers) == 5
    assert layers[0].std == pytest.approx(first, rel=0.03)
    assert last[0] <= layers[4].std <= last[1]
    assert all(layer.histogram.total == 100_000 for layer in layers)


def test_equal_weights_stay_equal():
    results = symmetry.run(quiet).results["symmetry"]
    np.testing.assert_allclose(results["zero"]["loss"], np.log(2), atol=1e-12)
    assert results["constant"]["unit_spread"] < 1e-12
    assert results["constant"]["loss"][-1] > results["xavier"]["loss"][-1] + 0.2


@pytest.mark.parametrize("factor", variance_law.FACTORS)
def test_the_variance_law(factor):
    for series in variance_law.measure_factor(factor).values():
        np.testing.assert_allclose(series["measured"], series["predicted"], rtol=0.05)


def test_experiments_run_alone_and_add_to_the_results(tmp_path):
    for name in ("activations", "variance"):
        assert cli.main(["reproduce", "--out", str(tmp_path), name]) == 0
    assert {p.name for p in tmp_path.iterdir()} == {
        "activations.png",
        "variance.png",
        "results.json",
    }
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results) == {"activations", "variance"}
    assert results["activations"]["relu-kaiming"][0]["above_1"] == pytest.approx(0.24, abs=0.01)


def test_an_unknown_experiment_is_refused(tmp_path, capsys):
    assert cli.main(["reproduce", "--out", str(tmp_path), "symetry"]) == 2
    assert "Did you mean 'symmetry'" in capsys.readouterr().err
