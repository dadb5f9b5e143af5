"""Every call that takes data takes a user's own data set."""

import pytest
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from toys import pixel_net

import xbottleneck as xb


@pytest.mark.parametrize("finetune", [False, True])
def test_fit_and_evaluate_on_loaders(shapes_folder, tmp_path, finetune):
    model = xb.wrap_classifier(pixel_net(), input_size=32)
    whole = ImageFolder(shapes_folder, model.backbone.preprocessing)
    held = [row for row in range(90) if row % 3 == 0]
    train = Subset(whole, [row for row in range(90) if row % 3])
    xb.fit(model, DataLoader(train, 16, shuffle=True), epochs=2, finetune=finetune)
    assert model.classes == whole.classes

    loader = DataLoader(Subset(whole, held), batch_size=30)
    x, y = next(iter(loader))
    right = (model(x).argmax(1) == y).float().mean()
    assert xb.evaluate(model, loader)["accuracy"] == pytest.approx(float(right))
    assert xb.report(model, loader, tmp_path / "page.html", images=2).is_file()


def test_compare_and_analyses(trained, shapes_data):
    rows = shapes_data.dataset(trained, "test")
    assert "gradcam" in str(xb.compare(trained, rows, ["gradcam"], ["deletion"], images=2))
    ours, theirs = (xb.intervention_curves(trained, data) for data in (shapes_data, rows))
    assert ours.to_dict() == theirs.to_dict()
