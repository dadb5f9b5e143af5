"""A short fit, audit and report as they run with the extra `kmedoids`, which holds numpy below 2.

`make test-numpy-1` runs this file in that environment. The rest of the suite does not collect it.
"""

import numpy as np
import pytest
import torch
from sklearn_extra.cluster import KMedoids
from toys import pixel_net
from users import NAMES, TRANSFORM, own_logits, trained_on, write_folders

import xbottleneck as xb
from xbottleneck.metrics import concept_alignment


def test_this_is_numpy_1():
    assert np.__version__.startswith("1.26.")


@pytest.mark.filterwarnings("ignore:Steerability is low")  # as it is after so short a fit
def test_fit_and_report(shapes_data, tmp_path):
    model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, input_size=32)
    xb.fit(model, shapes_data, epochs=2)
    model = xb.load(xb.save(model, tmp_path / "model"))
    assert model.explain(shapes_data.paths[0]).image.size > (0, 0)
    xb.report(model, shapes_data, tmp_path / "report.html", images=2)
    assert shapes_data.concepts.names[0] in (tmp_path / "report.html").read_text()


def test_audit_and_report(tmp_path):
    net = trained_on(folder := write_folders(tmp_path / "data"))
    declared = xb.declare(net, preprocessing=TRANSFORM)
    audit = xb.audit(declared, folder, names=False, patterns=2, split="all")
    theirs = own_logits(net, folder).argmax(1) == torch.arange(3).repeat_interleave(20)
    assert audit.classes == NAMES and audit.accuracy == pytest.approx(theirs.float().mean().item())
    xb.report(audit, folder, tmp_path / "report.html", images=2)
    assert "Tumour" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scikit_learn_extras_clusterer():
    truth = np.arange(40)[:, None] % 2 == 0
    points = np.random.default_rng(0).normal(size=(40, 1, 2)) + 30 * truth[..., None]
    clusterer = KMedoids(init="k-medoids++", random_state=0)
    assert concept_alignment(points, truth, clusterer=clusterer).score == pytest.approx(1)
