"""What a CEM adds to ResNet-18 at 224 px, and what sharing one pass saves an intervention curve."""

from collections.abc import Callable

import timm
import torch
from timing import medians, show
from torch import Tensor, nn
from torch.nn import functional

import xbottleneck as xb

GROUPS, ORDERS, CLASSES = 28, 5, 200
NAMES = [f"part {index // 4}::value {index % 4}" for index in range(4 * GROUPS)]


def stepping(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().requires_grad_().parameters(), lr=1e-6, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def main() -> None:
    torch.manual_seed(0)
    net = timm.create_model("resnet18", num_classes=CLASSES).eval()
    model = xb.wrap_with_cem(net, NAMES, classes=CLASSES)
    x, labels = torch.randn(32, 3, 224, 224), torch.randint(CLASSES, (32,))
    truth = torch.randint(2, (32, len(NAMES))).float()
    with torch.no_grad():
        for size, rounds in ((1, 150), (8, 30)):
            calls = {"ours": lambda n=size: model.predict(x[:n]), "bare": lambda n=size: net(x[:n])}
            show(f"Predicting a batch of {size}", medians(calls, rounds))

    model.mark_trained(True)
    data = xb.load_tensors(
        x[:4], labels[:4], truth[:4], concept_names=NAMES, classes=CLASSES, split="test"
    )

    @torch.no_grad()
    def calling_again() -> None:
        for _ in range(ORDERS):
            places = torch.randperm(GROUPS).repeat_interleave(4)
            for asked in range(GROUPS + 1):
                model.predict(x[:4], truth[:4].masked_fill(places >= asked, torch.nan))

    def curve() -> None:
        xb.intervention_curves(model, data, repeats=ORDERS, cache=False, progress=False)

    curve()
    rivals = {"ours": curve, "calling the model for each point": calling_again}
    show("A curve on four images, with no cache", medians(rivals, 1, warm=0))

    loss = xb.ConceptLoss(model, training_concepts=truth, training_labels=labels)
    steps = {
        "ours": stepping(model, lambda: loss(x, labels, truth)),
        "bare": stepping(net, lambda: functional.cross_entropy(net(x), labels)),
    }
    show("Fine-tuning a batch of 32, with RandInt and swaps", medians(steps, 8, warm=1))


if __name__ == "__main__":
    main()
