"""Train a concept model in a plain PyTorch loop, on image files, and explain one of them.

So that it needs no download, it draws its own images and starts from a tiny untrained network.
With your own data, point `main` at your folder and its table, and create the network with

    net = timm.create_model("resnet18", pretrained=True)
"""

from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import xbottleneck as xb

# A categorical concept has a list of values, and a yes/no concept has None.
CONCEPTS = {"colour": ["red", "yellow", "blue"], "round": None, "large": None}
CLASSES = [f"{colour} {shape}" for colour in CONCEPTS["colour"] for shape in ("round", "angular")]
EPOCHS = 8

TRANSFORM = transforms.Compose(
    [transforms.Resize((48, 48)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)
AUGMENTED = transforms.Compose([transforms.RandomHorizontalFlip(), TRANSFORM])


class Shapes(Dataset):
    """Each item is an image's tensor, its class, and a number for each slot of the concepts."""

    def __init__(self, table: pd.DataFrame, transform: transforms.Compose) -> None:
        self.rows, self.transform = table.to_dict("records"), transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, torch.Tensor]:
        row = self.rows[index]
        x = self.transform(Image.open(row["file"]).convert("RGB"))
        colours = [row["colour"] == value for value in CONCEPTS["colour"]]
        concepts = torch.tensor([*colours, row["round"], row["large"]]).float()
        return x, CLASSES.index(row["label"]), concepts


def draw_images(folder: Path, count: int = 600) -> pd.DataFrame:
    """Write images to a folder, and give their table. This stands in for your own data."""
    data, rows = xb.datasets.shapes(count), []
    folder.mkdir(exist_ok=True)
    for index in range(count):
        data.inputs[index].save(file := folder / f"{index}.png")
        colour, shape = data.classes[data.labels[index]].split()
        is_large = bool(data.concept_values[index, data.concepts.slots.index("large")])
        label = f"{colour} {'round' if shape == 'circle' else 'angular'}"
        rows.append((file, label, colour, shape == "circle", is_large))
    return pd.DataFrame(rows, columns=["file", "label", "colour", "round", "large"])


def main() -> None:
    torch.manual_seed(0)
    table = draw_images(Path("shapes"))
    train, test = table[:500], table[500:]
    batches = DataLoader(Shapes(train, AUGMENTED), batch_size=32, shuffle=True)

    net = timm.create_model("test_resnet")
    # The model reads files through the transform that you evaluate with, and saves it.
    model = xb.wrap_with_cem(net, CONCEPTS, classes=CLASSES, preprocessing=TRANSFORM, finetune=True)
    criterion = xb.ConceptLoss(model)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(batches))

    for epoch in range(EPOCHS):
        for x, labels, concepts in batches:
            optimizer.zero_grad()
            criterion(x, labels, concepts).backward()
            optimizer.step()
            schedule.step()
        print(epoch + 1, {name: round(float(term), 3) for name, term in criterion.terms.items()})

    print(xb.evaluate(model, Shapes(test, TRANSFORM)), end="\n\n")
    xb.save(model, "shapes-model")
    print(xb.load("shapes-model").explain(test.file.iloc[0], intervene={"colour": "blue"}))


if __name__ == "__main__":
    main()
