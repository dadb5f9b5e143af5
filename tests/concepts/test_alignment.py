"""The concept alignment score, and mutual information."""

import json
import math
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.metrics import homogeneity_score, pairwise_distances

import xbottleneck as xb
from xbottleneck.concepts.analyses import alignment as cas
from xbottleneck.concepts.analyses import medoids
from xbottleneck.metrics import concept_alignment, mutual_information

ROOT = Path(__file__).parents[2]
ORACLE = Path(os.environ.get("XBOTTLENECK_ORACLE", ROOT / ".venv" / "oracle" / "bin" / "python"))


def blobs(n, m, gap, seed=0, share=0.4):
    generator = np.random.default_rng(seed)
    truth = generator.random((n, 1)) < share
    return generator.normal(size=(n, 1, m)) + gap * truth[..., None] / m**0.5, truth


@pytest.mark.skipif(
    not ORACLE.exists(), reason="`make test` builds scikit-learn-extra's environment"
)
@pytest.mark.parametrize("mode", ["reference", "paper"])
def test_against_scikit_learn_extra(mode, tmp_path):
    cases = {
        "noise": blobs(300, 16, 0),
        "apart": blobs(400, 16, 4),
        "logits": blobs(300, 1, 2),
        "rare": blobs(250, 4, 3, share=0.05),
        "fewer rows than counts": blobs(30, 2, 1),
    }
    # Rounding picks a pair's medoid, and two builds of BLAS can round differently. On this grid
    # every dot product is exact, so both environments get the same distances.
    cases = {name: (np.round(4096 * x) / 4096, truth) for name, (x, truth) in cases.items()}
    cases["single precision"] = cases["apart"][0].astype(np.float32), cases["apart"][1]
    cases["hard"] = cases["noise"][1][..., None].astype(float), cases["noise"][1]
    files = [tmp_path / f"{name}.npz" for name in cases]
    for file, (points, truth) in zip(files, cases.values(), strict=True):
        np.savez(file, points=points[:, 0], truth=truth[:, 0])
    command = [ORACLE, ROOT / "benchmarks" / "cas_peer.py", mode, *files]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs = dict(zip(cases, (one["score"] for one in json.loads(done.stdout)), strict=True))
    ours = {name: float(concept_alignment(*case, mode=mode)) for name, case in cases.items()}
    assert ours == pytest.approx(theirs, abs=0.002)


@pytest.mark.parametrize("seed", range(6))
def test_the_shortcuts_of_k_medoids_end_at_a_fixed_point(seed):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=(120, 3))
    distances, weights = pairwise_distances(points), generator.integers(1, 5, 120).astype(float)
    order = medoids.spread_out(distances, weights, seed)
    assert sorted(order) == list(range(120))
    for labels in medoids.clusterings(distances, order, [2, 5, 9], weights):
        members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        if min(map(len, members)) > 2:
            centres = [own[(distances[own][:, own] @ weights[own]).argmin()] for own in members]
            assert np.array_equal(distances[centres].argmin(0), labels)
        truth = generator.random(120) < 0.3
        assert cas.homogeneity(truth, labels) == pytest.approx(homogeneity_score(truth, labels))


@pytest.mark.parametrize("share", [0.5, 0.02])
def test_a_perfect_hard_predictor_scores_one_only_in_the_default_mode(share):
    truth = torch.rand(400, 2) < share
    result = concept_alignment(truth.float()[..., None], truth)
    assert float(result) == pytest.approx(1) and result.floor < 0.1
    assert float(concept_alignment(truth, truth, mode="reference")) < 0.7


def test_noise_scores_its_floor_and_a_clean_code_far_more():
    noise, clean = (concept_alignment(*blobs(400, 8, gap)) for gap in (0, 12))
    assert noise.score == pytest.approx(noise.floor, abs=0.04) and 0.4 < noise.floor < 0.7
    assert clean.score > 0.99 and clean.floor == pytest.approx(noise.floor, abs=0.04)


def test_constant_concepts_are_named_unknown_rows_left_out_and_jobs_agree():
    points, truth = blobs(100, 2, 3)
    both, values = points.repeat(3, 1), np.hstack([truth, np.ones((100, 1)), truth])
    values[50:, 2] = np.nan
    result = concept_alignment(both, values, names="abc", n_jobs=2)
    assert result.skipped == ["b"] and '"b"' in str(result)
    assert result.per_concept["c"] == concept_alignment(points[:50], truth[:50]).score
    assert result == concept_alignment(both, values, names="abc", n_jobs=1)


def test_a_shared_latent_must_be_declared():
    points, truth = blobs(80, 5, 20)
    both = np.hstack([truth, ~truth])
    assert concept_alignment(points[:, 0], both, shared=True).score == pytest.approx(1)
    with pytest.raises(xb.DataError, match="shared=True"):
        concept_alignment(points[:, 0], both)


def test_many_rows_are_subsampled_with_a_warning():
    with pytest.warns(xb.XBottleneckWarning, match="random 200 of 300,000"):
        assert concept_alignment(*blobs(300_000, 2, 20), max_samples=200).size == 200


@pytest.mark.parametrize("clusterer", [KMeans(n_init=1, random_state=0), AgglomerativeClustering])
def test_any_clusterer_plugs_in(clusterer):
    assert concept_alignment(*blobs(60, 2, 30), clusterer=clusterer).score == pytest.approx(1)


@pytest.mark.parametrize(
    ("points", "truth", "options", "message"),
    [
        (np.zeros((5, 2, 3)), np.zeros((5, 3)), {}, "N×k×m"),
        (np.full((2, 1), np.nan), [[0], [1]], {}, "NaN"),
        (np.zeros((2, 1)), [[0], [2]], {}, "from 0 to 1"),
        (np.zeros((2, 1)), [[1], [1]], {}, "two values"),
        (np.zeros((2, 1)), [[0], [1]], {"mode": "fast"}, "reference"),
        (np.eye(2), np.eye(2), {"clusterer": "kmeans"}, "n_clusters"),
    ],
)
def test_bad_input(points, truth, options, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        concept_alignment(points, truth, **options)


def test_a_constant_code_holds_no_bits():
    code, labels = torch.full((60, 4), 7.0), torch.arange(60) % 3
    assert mutual_information(code) == pytest.approx(0, abs=1e-9)
    assert mutual_information(code, labels) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("classes", [2, 3, 8])
def test_separated_classes_hold_the_log_of_their_number(classes):
    labels = torch.arange(2400) % classes  # more rows than one block holds
    code = 50 * torch.eye(classes)[labels]
    assert mutual_information(code) == pytest.approx(math.log2(classes))
    noisy = code + torch.randn_like(code)
    assert mutual_information(noisy, labels) == pytest.approx(math.log2(classes))


def test_information_by_hand():
    # Two points a unit apart, with a variance of a half: each kernel row is 1 and 1/e.
    bits = mutual_information([[0.0], [1.0]], variance=0.5)
    assert bits == pytest.approx(-math.log2((1 + 1 / math.e) / 2))
    # The code is the first concept, and says nothing of the second. The last row is unknown.
    concepts = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [math.nan, math.nan]])
    assert mutual_information([0, 0, 9, 9, 9], concepts) == pytest.approx((1 + 0) / 2)
