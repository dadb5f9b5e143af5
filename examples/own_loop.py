"""Train a concept model in a loop of your own, on a plain module and tensors."""

import torch
from torch import nn

import xbottleneck as xb


def main() -> None:
    torch.manual_seed(0)
    points = torch.rand(2000, 2)
    concepts = (points > 0.5).float()
    labels = (concepts[:, 0] != concepts[:, 1]).long()
    data = xb.load_tensors(
        points, labels, concepts, concept_names=["right", "top"], classes=["same", "different"]
    )

    net = nn.Sequential(nn.Linear(2, 64), nn.LeakyReLU(), nn.Linear(64, 64), nn.LeakyReLU())
    model = xb.wrap_with_cem(net, data.concepts, classes=data.classes)
    model.backbone.requires_grad_(True)  # it starts frozen
    loss = xb.ConceptLoss(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = torch.utils.data.DataLoader(data.dataset(model), batch_size=128, shuffle=True)

    model.train()
    for _ in range(30):
        for x, label, concept_values in batches:
            optimizer.zero_grad()
            loss(x, label, concept_values).backward()
            optimizer.step()
    model.eval()

    print(xb.evaluate(model, data), end="\n\n")
    print(model.explain(torch.tensor([0.9, 0.2])))


if __name__ == "__main__":
    main()
