import pytest
from users import trained_on, write_folders


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """New images of "Tumour", "benign" and "cyst", which the two usual sorts order differently."""
    return write_folders(tmp_path_factory.mktemp("held-out"), seed=1)


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """Trained on other such images, squashed to 32 px, with no normalisation."""
    return trained_on(write_folders(tmp_path_factory.mktemp("train")))
