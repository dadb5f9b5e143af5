import copy
import gc
import os

import hypothesis
import matplotlib
import pytest
import torch
from stand_in_hub import hub  # noqa: F401
from toys import pixel_net, write_shapes

import xbottleneck as xb
from xbottleneck.cli import main

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")
# No such model exists, so audits go on as they do offline.
os.environ["XBOTTLENECK_SUBJECT_MODEL"] = "none"
# The files that take about six seconds or more, the slowest first.
SLOW_FILES = """
    writing package examples check devices manual repair parallel statistics audit_page gate debate
    commands export resume audit report concept_cues figures compare steering places fit attribute
    own_loop libraries cli backbone state storage runner transforms no_patterns annotate dinov2
    limits leaks conformance check_data pattern_debates changes channel_order repair_harm
    propagation explain_many alignment swaps corrections checkpoints studies round_trip
    known_answers region_debates tutorials printing
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Slow files start first, so that neither worker is left alone with one at the end."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES.split())}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))
    for item in (item for item in items if item.path.stem in ranks):
        item.add_marker(pytest.mark.slow)
    gc.freeze()  # or every full collection walks through all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Shared fixtures are made before `isolated`, and must not depend on what ran earlier."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XBOTTLENECK_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes_folder(tmp_path_factory):
    """90 images in class folders, with labels.csv beside them. Tests must not change it."""
    return write_shapes(tmp_path_factory.mktemp("shapes"), 90)


@pytest.fixture(scope="session")
def shapes_data(shapes_folder):
    return xb.load_images(shapes_folder, table=shapes_folder / "labels.csv")


@pytest.fixture(scope="session")
def _trained(shapes_data):
    torch.manual_seed(0)
    model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, input_size=64)
    xb.fit(model, shapes_data, epochs=5, cache=False)
    return model


@pytest.fixture
def trained(_trained):
    """A briefly trained CEM on a tiny timm ResNet."""
    return copy.deepcopy(_trained)


@pytest.fixture(scope="session")
def planted():
    return xb.datasets.planted(900)


@pytest.fixture(scope="session")
def patch_classifier(planted):
    """It has learnt to read the planted patch. Tests must not change it."""
    torch.manual_seed(0)
    model = xb.wrap_classifier(pixel_net(), input_size=64, preprocessing={"crop_pct": 1.0})
    rates = {"learning_rate": 0.01, "backbone_learning_rate": 0.005}
    xb.fit(model, planted, finetune=True, epochs=6, augment=False, cache=False, **rates)
    return model


@pytest.fixture(scope="session")
def _debater(patch_classifier, planted):
    debater = xb.wrap_with_debate(patch_classifier)
    xb.fit(debater, planted, epochs=2, cache=False)
    return debater


@pytest.fixture
def debater(_debater):
    return copy.deepcopy(_debater)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run
