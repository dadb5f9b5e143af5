"""A user's own pipeline, with no xbottleneck in it: class folders, ImageFolder and a plain loop."""

import colorsys

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

NAMES = ["Tumour", "benign", "cyst"]
SIDE = 32
# The tests' tiny ResNet expects 96 px, a crop and statistics of 0.5, so this differs in all.
TRANSFORM = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])


def stripes(kind, count, random):
    """96×64 values from 0 to 1. The class is the stripes' spacing, which a wrong size changes."""
    rows, columns = np.mgrid[:64, :96]
    along = rows if kind % 3 == 2 else columns
    waves = np.sin(2 * np.pi * along / (12, 26, 12)[kind % 3] + random.uniform(0, 7))
    tint = colorsys.hsv_to_rgb(kind / count, 0.8, 1) if count > 3 else random.uniform(0.7, 1, 3)
    noise = random.normal(0, 0.05, (64, 96, 3))
    return ((0.5 + 0.25 * waves[..., None]) * tint + noise).clip(0, 1)


def save_plainly(values, path):
    Image.fromarray((255 * values).astype(np.uint8)).save(path)


def write_folders(folder, names=NAMES, each=20, seed=0, save=save_plainly):
    random = np.random.default_rng(seed)
    for kind, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for at in range(each):
            save(stripes(kind, len(names), random), folder / name / f"{at}.png")
    return folder


def tensors(dataset):
    x, labels = zip(*dataset, strict=True)
    return torch.stack(x), torch.tensor(labels)


def tiny_resnet(outputs):
    """timm's default of 160 px would only make the search for its preprocessing slower."""
    size = {"input_size": (3, 96, 96)}
    return timm.create_model("test_resnet", num_classes=outputs, pretrained_cfg_overlay=size)


def train(dataset, net=None, loss=nn.functional.cross_entropy, steps=60):
    torch.manual_seed(0)
    x, labels = tensors(dataset)
    net = net() if net else tiny_resnet(int(labels.max()) + 1)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(steps + 30):
        rows = torch.randperm(len(x))[:32]
        optimizer.zero_grad()
        with torch.set_grad_enabled(step < steps):  # the last steps let batch norm catch up
            error = loss(net(x[rows]), labels[rows])
        if step < steps:
            error.backward()
            optimizer.step()
    return net.eval()


def trained_on(folder, transform=TRANSFORM, **options):
    return train(ImageFolder(folder, transform), **options)


def own_logits(net, folder, transform=TRANSFORM, **options):
    with torch.no_grad():
        return net(tensors(ImageFolder(folder, transform, **options))[0])


def our_logits(model, folder):
    """Of the same files in the same order, read by the model itself."""
    from xbottleneck.data.inputs import as_batch

    files = [path for path, _ in ImageFolder(folder).samples]
    with torch.no_grad():
        return model.backbone.logits(as_batch(files, model.backbone))


def quick_audit(net, data, **options):
    import xbottleneck as xb

    return xb.audit(net, data, cues=[], names=False, effects=False, patterns=2, **options)
