"""A user's own pipeline around a wrapped model: their transform, tensors and training loop."""

import torch
from PIL import Image
from torchvision import transforms

import xbottleneck as xb

# Neither the size, the resize nor the statistics are those that the networks come with.
TRANSFORM = transforms.Compose(
    [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.3, 0.6)]
)


def tensors(data, transform=TRANSFORM):
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in data.paths])
    return x, data.labels, data.concept_values


def run(loss, batch, steps=3, optimizer=None, size=16, start=0):
    """Each step's loss. It never calls train(), and its batches follow from the step's number."""
    optimizer, losses = optimizer or torch.optim.AdamW(loss.parameters(), 0.01), []
    for step in range(start, start + steps):
        rows = torch.randperm(len(batch[0]), generator=torch.Generator().manual_seed(step))[:size]
        optimizer.zero_grad()
        value = loss(*(part[rows] for part in batch))
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def looped(net, data, **options):
    model = xb.wrap_with_cem(net, data.concepts, classes=data.classes, **options)
    run(xb.ConceptLoss(model), tensors(data))
    return model
