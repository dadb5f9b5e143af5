"""Concept models on 200 species, from Waterbirds' photos and CUB's attributes.

    python benchmarks/species.py peer|incomplete|ignore|intcem --waterbirds FOLDER --cub FOLDER

`peer` sets our CEM beside pytorch-concepts', and `intcem` beside the plugin's head, on frozen
DINOv2-S. `incomplete` keeps a quarter of the groups, and adds noise to the test images. `ignore`
trains with and without ignore=["background"], on frozen ResNet-50.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import real_data
import timm
import torch
from PIL import Image
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import mean
from xbottleneck.concepts.inquiry import Inquiry, Questions, policy_named
from xbottleneck.data.alignment import align
from xbottleneck.papers.concept_study import some_groups

QUIET: dict[str, Any] = {"progress": False, "resume": False}
STEPS = [0, 1, 2, 4, 7, 14, 21, 28]


def show(name: str, runs: Sequence[Sequence[float]], digits: int = 1) -> None:
    cells = (mean(column) for column in zip(*runs, strict=True))
    spans = (f"{m:.{digits}f}" + (f" ± {m.high - m:.{digits}f}" if runs[1:] else "") for m in cells)
    print(f"{name}: {', '.join(spans)}", flush=True)


def dino(data: xb.Data, kind: str = "cem") -> xb.ConceptModel:
    net = real_data.backbone("DINOv2-S")
    return xb.wrap_with_bottleneck(net, data.concepts, kind, input_size=224)


def timed(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def curve(classify: Callable[[Tensor], Tensor], data: xb.Data, seed: int) -> list[float]:
    """Accuracy as groups are corrected, in a random order that only the seed decides."""
    rows, questions = data.rows("test"), Questions.of(data.concepts, "group")
    draws = torch.rand(len(rows), len(questions), generator=torch.Generator().manual_seed(seed))
    turns, truth = draws.argsort(1)[:, questions.of_slot], data.concept_values[rows]
    with torch.no_grad():
        each = (
            classify(truth.masked_fill(turns >= n, torch.nan)) for n in range(len(questions) + 1)
        )
        return [100 * float((one.argmax(1) == data.labels[rows]).float().mean()) for one in each]


def fit_peer(data: xb.Data, x: dict[str, Tensor], seed: int, randint: float) -> nn.Module:
    """By its own learner and loss, with the settings of its experiments' configuration files."""
    import pytorch_lightning as lightning
    import torch_concepts as pyc

    lightning.seed_everything(seed, verbose=False)
    count = len(data.concepts)
    labels, sizes = [*data.concepts.names, "class"], [1] * count + [len(data.classes)]
    named = pyc.Annotations(labels=labels, cardinalities=sizes)
    model = pyc.nn.ConceptEmbeddingModel(
        x["train"].shape[1],
        named,
        "class",
        16,
        lightning=True,
        train_inference=pyc.nn.DeterministicInference,
        train_inference_kwargs={"p_int": randint},
        loss=pyc.nn.ConceptLoss(binary=nn.BCEWithLogitsLoss(), categorical=nn.CrossEntropyLoss()),
        optim_class=torch.optim.AdamW,
        optim_kwargs={"lr": 0.00075},
    )

    def loader(split: str) -> Any:
        rows = data.rows(split)
        truth = torch.cat([data.concept_values[rows], data.labels[rows, None]], 1)

        def batch(at: list[int]) -> dict[str, Any]:
            given = pyc.AnnotatedTensor(truth[at], named.to_concept_space())
            return {"inputs": {"x": x[split][at]}, "concepts": {"c": given}}

        return torch.utils.data.DataLoader(
            range(len(rows)), 512, split == "train", collate_fn=batch
        )

    with tempfile.TemporaryDirectory() as folder:
        best = lightning.callbacks.ModelCheckpoint(
            folder, monitor="val_loss", save_weights_only=True
        )
        stops = [best, lightning.callbacks.EarlyStopping("val_loss", patience=20)]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=200, callbacks=stops, **quiet)
        trainer.fit(model, loader("train"), loader("val"))
        model.load_state_dict(torch.load(best.best_model_path, weights_only=False)["state_dict"])
    return model.eval()


def peer_classifier(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Its class layer, on what its own forward pass gives that layer, with corrections put in."""
    from torch_concepts.nn import MixConceptEmbeddingToConcept

    (layer,), seen = (m for m in model.modules() if isinstance(m, MixConceptEmbeddingToConcept)), {}
    hook = layer.register_forward_pre_hook(lambda _, a, given: seen.update(given), with_kwargs=True)
    with torch.no_grad(), hook:
        own = model(query=["concepts", "tasks"], input=x).logits.tensor[:, -200:]

    def classify(given: Tensor) -> Tensor:
        usual = seen["concepts"]
        return layer(
            **seen | {"concepts": usual.where(given.isnan().view_as(usual), given.view_as(usual))}
        )

    with torch.no_grad():
        torch.testing.assert_close(classify(torch.full((len(x), 112), torch.nan)), own)
    return classify


def fitted(data: xb.Data, concepts: Any, seed: int, **settings: Any) -> xb.ConceptModel:
    """A CEM on features; or with no concepts, a plain head."""
    net = nn.Identity()
    model = xb.wrap_with_cem(net, concepts) if concepts else xb.wrap_classifier(net)
    xb.fit(model, data, seed=seed, **QUIET, **settings)
    return model


def scores(model: xb.ConceptModel, data: xb.Data, *names: str) -> list[float]:
    return [100 * value for value in xb.evaluate(model, data, names, progress=False).values()]


def peer(data: xb.Data, seeds: range) -> None:
    data = real_data.as_features(data, "DINOv2-S")
    x = {split: data.inputs.batch(rows.tolist(), None) for split, rows in data.splits.items()}
    spread, centre = torch.std_mean(x["train"], 0)
    scaled = {split: (one - centre) / spread for split, one in x.items()}
    curves, seconds, others = dict[str, Any](), dict[str, Any](), []
    for seed in seeds:
        started, model = time.process_time(), fitted(data, data.concepts, seed)
        own = dict.fromkeys(("ours", "ours, not propagated"), time.process_time() - started)
        classifiers = {
            name: lambda given, on=on, model=model: (
                model.predict(x["test"], given, propagate=on).logits
            )
            for name, on in zip(own, (None, False), strict=True)
        }
        others.append(scores(model, data, "concept_accuracy", "steerability"))
        for name, randint in (("pytorch-concepts", 0.0), ("the same, with RandInt", 0.25)):
            started, theirs = time.process_time(), fit_peer(data, scaled, seed, randint)
            own[name] = time.process_time() - started
            classifiers[name] = peer_classifier(theirs, scaled["test"])
        for name, classify in classifiers.items():
            curves.setdefault(name, []).append(curve(classify, data, seed))
            seconds.setdefault(name, []).append([own[name]])
            print(seed, name, [round(curves[name][-1][n], 1) for n in STEPS], own[name], flush=True)
    show("Our concept accuracy and steerability", others)
    for name, own_curves in curves.items():
        show(f"{name}, with {STEPS} groups", [[one[n] for n in STEPS] for one in own_curves])
        show("  CPU seconds", seconds[name], 0)
        lead = (torch.tensor(curves["ours"]) - torch.tensor(own_curves)).mean(0)
        print(
            f"  We are behind with these numbers of groups: {(lead < 0).nonzero()[:, 0].tolist()}"
        )


@torch.no_grad()
def with_salt_and_pepper(data: xb.Data, rows: Tensor) -> Tensor:
    """The features of some images, with a tenth of their pixels set to black or white."""
    model, generator, found = dino(data).eval(), torch.Generator().manual_seed(0), []
    prepare = model.backbone.preprocessing
    black, white = (prepare(Image.new("RGB", (256, 256), name)) for name in ("black", "white"))
    for part in rows.split(16):
        x = data.inputs.batch(part.tolist(), prepare)
        draws = torch.rand(len(x), 1, *x.shape[2:], generator=generator)
        found.append(model.embed(x.where(draws > 0.05, black).where(draws < 0.95, white)))
    return torch.cat(found)


def incomplete(images: xb.Data, seeds: range) -> None:
    """The noise is on 800 test images."""
    rows = sample(images.rows("test"), 800, 0)
    noisy, data = with_salt_and_pepper(images, rows), real_data.as_features(images, "DINOv2-S")
    runs, controls = [], []
    for seed in seeds:
        model = fitted(data, some_groups(data, 0.25, seed), seed)
        truth = align(data, model.concepts, model.classes).concept_values[rows]
        with torch.no_grad():
            answers = (model.predict(noisy, given).logits.argmax(1) for given in (None, truth))
            shifted = [100 * float((one == data.labels[rows]).float().mean()) for one in answers]
        some = dataclasses.replace(data, splits=data.splits | {"test": rows})
        runs.append(
            [*scores(model, data, "accuracy"), *shifted, *scores(model, some, "concept_ceiling")]
        )
        control = xb.wrap_with_bottleneck(nn.Identity(), data.concepts, "no_concepts")
        xb.fit(control, data, seed=seed, **QUIET)
        heads = fitted(data, None, seed), fitted(data, None, seed, denoise=False), control
        controls.append([scores(one, data, "accuracy")[0] for one in heads])
    show("A quarter: clean; noisy; noisy and all corrected; the concepts alone", runs)
    show("A plain head; the same with denoise=False; no_concepts", controls)


def ignore(data: xb.Data, seeds: range) -> None:
    test, is_usual = data.rows("test"), torch.tensor(data.columns["background"] == "usual")
    parts = {"usual": test[is_usual[test]], "unusual": test[~is_usual[test]], "all": test}
    for cues in ([], ["background"]):
        runs = []
        for seed in seeds:
            model = xb.wrap_with_cem(
                timm.create_model("resnet50.tv_in1k", pretrained=True), data.concepts
            )
            xb.fit(model, data, seed=seed, ignore=cues, **QUIET)
            usual, unusual, every = (
                xb.evaluate(
                    model,
                    dataclasses.replace(data, splits={"test": rows}),
                    ["concept_auc", "accuracy"],
                    progress=False,
                )
                for rows in parts.values()
            )
            aucs = usual["concept_auc"], unusual["concept_auc"]
            runs.append([*aucs, aucs[0] - aucs[1], every["accuracy"]])
            print(seed, cues, runs[-1], flush=True)
        show(f"ignore={cues}: AUC if usual, if unusual, their gap, and accuracy", runs, 4)


def intcem(data: xb.Data, seeds: range) -> None:
    """On 1,000 test images."""
    test = data.rows("test")[
        torch.randperm(5794, generator=torch.Generator().manual_seed(0))[:1000]
    ]
    some, found = dataclasses.replace(data, splits={"test": test}), dict[str, Any]()
    for seed in seeds:
        for kind, policies in (("cem", []), ("intcem", ["intcem"])):
            model, policies = dino(data, kind), [*policies, "expected_change", "random"]
            seconds = timed(functools.partial(xb.fit, model, data, seed=seed, **QUIET))
            curves = xb.intervention_curves(
                model, some, policies=policies, seed=seed, progress=False
            )
            for policy in policies:
                accuracies = [100 * curves.accuracy(policy=policy)[n] for n in STEPS]
                cost = question_cost(model, some, policy)
                found.setdefault(f"{kind}, {policy}", []).append([*accuracies, seconds, cost])
    for name, runs in found.items():
        show(f"{name}, with {STEPS} groups; seconds to fit; ms a question", runs, 2)


@torch.no_grad()
def question_cost(model: xb.ConceptModel, data: xb.Data, policy: str) -> float:
    """Milliseconds for one image."""
    encoding = model.encode(model.extract(data, data.rows("test")[:1], True, False))
    questions, blank = Questions.of(model.concepts, "group"), torch.nan * encoding.logits
    is_open, choose = torch.ones(1, len(questions), dtype=torch.bool), policy_named(policy)
    inquiry = Inquiry(model.head, encoding, questions, is_open, blank, torch.Generator())
    return 10 * timed(lambda: [choose(inquiry) for _ in range(100)])


def main() -> None:
    parts = {part.__name__: part for part in (peer, incomplete, ignore, intcem)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    for folder in ("waterbirds", "cub"):
        parser.add_argument(f"--{folder}", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](
        xb.datasets.waterbirds(args.waterbirds, args.cub, verify=False), range(args.seeds)
    )


if __name__ == "__main__":
    main()
