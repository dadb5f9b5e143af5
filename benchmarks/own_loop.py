"""`fit` beside a plain loop and a Lightning module on WBCAtt, and every way of using their models.

    python benchmarks/own_loop.py FOLDER [--models resnet vit] [--images 2000] [--side 96]

FOLDER holds the authors' three CSV files and PBC_dataset_normal_DIB. Every layer is fine-tuned,
with the learning rates, the decay and the augmentation that `fit` uses. Neither loop calls train().
"""

import argparse
import dataclasses
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lightning
import onnxruntime
import real_data
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.models import saved_transforms
from xbottleneck.training.batches import flip_and_shift

# Each one's name in timm, and the learning rate of its backbone.
MODELS = {"resnet": ("resnet18.a1_in1k", 1e-3), "vit": ("vit_tiny_patch16_224", 5e-5)}
EPOCHS, BATCH, COMPARED = 6, 32, 200


class Cells(Dataset):
    def __init__(self, data: xb.Data, split: str, transform: Callable) -> None:
        self.data, self.rows, self.transform = data, data.rows(split).tolist(), transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        row = self.rows[index]
        x = self.transform(Image.open(self.data.paths[row]).convert("RGB"))
        return x, self.data.labels[row], self.data.concept_values[row]


class Module(lightning.LightningModule):
    def __init__(self, model: xb.ConceptModel, rate: float, steps: int) -> None:
        super().__init__()
        self.model, self.loss, self.rate, self.steps = model, xb.ConceptLoss(model), rate, steps

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(*batch)

    def configure_optimizers(self) -> dict:
        optimizer, schedule = optimizing(self.model, self.rate, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def optimizing(model: xb.ConceptModel, rate: float, steps: int) -> tuple:
    groups = [{"params": part.parameters()} for part in (model.head, model.backbone)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-3, rate], steps)


def plain_loop(model: xb.ConceptModel, batches: DataLoader, rate: float) -> None:
    loss = xb.ConceptLoss(model)
    optimizer, schedule = optimizing(model, rate, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
            schedule.step()


def with_lightning(model: xb.ConceptModel, batches: DataLoader, rate: float) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_epochs=EPOCHS, enable_model_summary=False, **quiet)
    trainer.fit(Module(model, rate, EPOCHS * len(batches)), batches)


def gaps(model: xb.ConceptModel, blank: xb.ConceptModel, cells: Cells) -> dict[str, float]:
    """The largest difference between a logit on a file, and the model's on the user's tensor."""
    files = [cells.data.paths[row] for row in cells.rows[:COMPARED]]
    x = next(iter(DataLoader(cells, COMPARED)))[0]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        blank.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
        loaded = xb.load(xb.save(model, f"{folder}/model"))
        models = {"directly": model, "loaded": loaded, "state_dict": blank}
        found = {name: one.predict(files).logits for name, one in models.items()}
        session = onnxruntime.InferenceSession(xb.export(model, f"{folder}/model.onnx"))
        # As a deployment would, from nothing but the file's own description of its transform.
        steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
        transform = saved_transforms.build(steps)
        pixels = torch.stack([transform(Image.open(file)) for file in files]).numpy()
        found["ONNX"] = torch.from_numpy(session.run(["logits"], {"input": pixels})[0])
        expected = model.eval()(x)
    return {name: float((logits - expected).abs().max()) for name, logits in found.items()}


def run(name: str, data: xb.Data, side: int, seed: int) -> None:
    architecture, rate = MODELS[name]
    net = timm.create_model(
        architecture, pretrained=True, **{"img_size": side} if name == "vit" else {}
    )
    config = timm.data.resolve_model_data_config(net)
    steps = [transforms.Resize((side, side)), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(config["mean"], config["std"])])
    augmented = transforms.Compose([flip_and_shift, transform])
    batches = DataLoader(Cells(data, "train", augmented), BATCH, shuffle=True)
    ways = {
        "fit": lambda m: xb.fit(m, data, epochs=EPOCHS, seed=seed, cache=False, progress=False),
        "plain loop": functools.partial(plain_loop, batches=batches, rate=rate),
        "Lightning": functools.partial(with_lightning, batches=batches, rate=rate),
    }
    for way, train in ways.items():
        torch.manual_seed(seed)
        model = xb.wrap_with_cem(
            net, data.concepts, classes=data.classes, preprocessing=transform, finetune=True
        )
        started = time.process_time()
        train(model)
        seconds, metrics = time.process_time() - started, ["accuracy", "steerability"]
        scores = xb.evaluate(
            model, data, [*metrics, "concept_accuracy"], cache=False, progress=False
        )
        print(f"{name}, {way}: {seconds:.0f} s;", *(f"{n} {v:.2%};" for n, v in scores.items()))
        found = gaps(model, xb.wrap_with_cem(net, data.concepts), Cells(data, "test", transform))
        print("  files against tensors:", *(f"{n} {v:.0e};" for n, v in found.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--images", type=int, default=2000, help="to train on")
    parser.add_argument("--side", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data = real_data.wbcatt(args.folder)
    train = sample(data.rows("train"), args.images, 0)
    data = dataclasses.replace(data, splits={**data.splits, "train": train})
    for name in args.models:
        run(name, data, args.side, args.seed)


if __name__ == "__main__":
    main()
