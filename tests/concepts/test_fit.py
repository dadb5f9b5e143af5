import math
import random

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from toys import (
    CLASSES,
    CONCEPTS,
    pixel_net,
    same_weights,
    vector_data,
    vector_model,
    vectors,
)

import xbottleneck as xb

QUICK = {"epochs": 15, "learning_rate": 0.03}
# Every head, and every schedule. Two stages also test `calibrate` and `class_parameters`.
RUNS = [
    ("cem", "joint"),
    ("fuzzy", "joint"),
    ("no_concepts", "joint"),
    ("boolean", "sequential"),
    ("hybrid", "sequential"),
    ("cem", "independent"),
    ("fuzzy_logit", "independent"),
]


@pytest.mark.parametrize(("kind", "schedule"), RUNS)
def test_every_head_and_schedule_learns_a_planted_rule(kind, schedule):
    model, data = vector_model(kind), vector_data()
    xb.fit(model, data, schedule=schedule, **QUICK)
    result = xb.evaluate(model, data, ["accuracy", "concept_accuracy"])
    assert result["accuracy"] >= 0.95
    assert (result["concept_accuracy"] >= 0.95) == (kind != "no_concepts")


def test_defaults_learn_and_corrections_fix_noisy_inputs():
    model, data = vector_model(), vector_data(3000, noise=0.5)
    xb.fit(model, data)
    result = xb.evaluate(model, data)
    assert result["accuracy"] < 0.8 and result["intervened_accuracy"] > 0.97


@pytest.mark.parametrize("schedule", ["sequential", "independent"])
def test_class_labels_cannot_reach_the_concepts_in_two_stages(schedule):
    x, labels, concepts = vectors()
    readings = []
    for given in (labels, labels.flip(0)):
        model = vector_model()
        split = {"train": slice(0, 300), "val": slice(300, None)}
        data = xb.load_tensors(x, given, concepts, split=split)
        xb.fit(model, data, schedule=schedule, epochs=3)
        readings.append(model.predict(x).concepts)
    assert torch.equal(*readings)


def test_half_of_the_labels_unknown():
    x, labels, concepts = vectors()
    labels[::2], concepts[1::2, :3], concepts[::3, 3:] = -1, math.nan, math.nan
    model = vector_model()
    xb.fit(model, xb.load_tensors(x, labels, concepts, concept_names=CONCEPTS), **QUICK)
    result = xb.evaluate(model, vector_data(), ["accuracy", "concept_f1"])
    assert result["accuracy"] > 0.95 and result["concept_f1"] > 0.95


def test_the_seed_alone_decides_and_the_callers_generator_is_left_alone():
    models, data = [vector_model() for _ in range(3)], vector_data()
    state = torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        xb.fit(model, data, seed=seed, epochs=2)
    assert same_weights(models[0], models[1]) and not same_weights(models[0], models[2])
    assert torch.equal(state, torch.get_rng_state())


def test_early_stopping_restores_the_best_weights():
    model, data = vector_model(), vector_data(100, noise=1.0)
    history = xb.fit(model, data, patience=4, learning_rate=0.05, randint=0, swap=0)
    best = min(history, key=lambda epoch: epoch.val_loss)
    assert best == history.best["joint"] and best.epoch < len(history) <= best.epoch + 4
    val = data.rows("val")
    loss = xb.ConceptLoss(model)(
        data.inputs.tensor[val], data.labels[val], data.concept_values[val]
    )
    assert loss.item() == pytest.approx(best.val_loss, rel=1e-4)


def test_the_test_split_has_no_effect_on_training():
    x, labels, concepts = vectors()
    split = {"train": slice(0, 300), "test": slice(300, None)}
    models = [vector_model(), vector_model()]
    for model, scale in zip(models, (1, 50), strict=True):
        inputs = torch.cat([x[:300], scale * x[300:]])
        history = xb.fit(model, xb.load_tensors(inputs, labels, concepts, split=split), epochs=2)
    assert same_weights(*models) and history[0].val_loss is not None


def test_first_fit_takes_classes_and_names_from_the_data_and_a_second_goes_on():
    model, data = xb.wrap_with_cem(nn.Linear(5, 9), 5), vector_data()
    first = xb.fit(model, data, epochs=5)
    assert model.classes == CLASSES and model.concepts == data.concepts
    assert xb.fit(model, data, epochs=1)[0].train_loss < first[0].train_loss / 2


def test_fine_tuning_learns_what_frozen_features_cannot():
    x = torch.rand(600, 2)
    concepts = (x > 0.5).float()
    data = xb.load_tensors(x, concepts[:, 0] != concepts[:, 1], concepts)
    narrow = nn.Linear(2, 2)
    narrow.weight.data = torch.tensor([[1.0, 0], [1, 0]])  # blind to the second input
    scores = []
    for finetune in (False, True):
        model = xb.wrap_with_bottleneck(narrow, 2, "fuzzy", predictor=[16])
        xb.fit(
            model,
            data,
            finetune=finetune,
            learning_rate=0.03,
            backbone_learning_rate=0.03,
            epochs=40,
        )
        scores.append(xb.evaluate(model, data, "accuracy")["accuracy"])
        assert model.backbone.frozen and not model.training
    assert scores[0] < 0.7 and scores[1] > 0.9


def test_augmentation_can_be_replaced_and_sees_only_training_images(shapes_data):
    seen = []

    def augment(image):
        seen.append(image)
        return image.rotate(90)

    model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, input_size=32)
    xb.fit(model, shapes_data, finetune=True, schedule="sequential", epochs=1, augment=augment)
    assert len(seen) == len(shapes_data.rows("train")) and isinstance(seen[0], Image.Image)


def test_a_timm_training_transform_is_seeded_too(shapes_data):
    net, augment = pixel_net(), timm.data.create_transform(32, is_training=True)
    models = [xb.wrap_classifier(net, input_size=32) for _ in range(2)]
    for model in models:
        random.random()
        xb.fit(model, shapes_data, finetune=True, epochs=1, augment=augment)
    assert same_weights(*models)


def test_a_loop_of_ones_own():
    model, data = vector_model(), vector_data()
    loss = xb.ConceptLoss(model.train())
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(5):
        for batch in torch.utils.data.DataLoader(data.dataset(model), batch_size=32):
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
    assert xb.evaluate(model, data)["accuracy"] > 0.95
    assert model.explain(torch.tensor([0.0, 0, 1, 1, 0])).class_name == "spotted blue"


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fit_with_gradients_turned_off(context):
    with context():
        model, data = xb.wrap_with_cem(nn.Linear(5, 9), CONCEPTS), vector_data()
        history = xb.fit(model, data, epochs=2, finetune=True)
    assert history[1].train_loss < history[0].train_loss


def test_a_nan_loss_names_the_cause_and_keeps_the_earlier_weights():
    model, data = vector_model(), vector_data()
    with pytest.raises(xb.TrainingError, match="NaN.*learning_rate"):
        xb.fit(model, data, learning_rate=1e30)
    assert not model.is_trained
    xb.fit(model, data, epochs=2)
    before = model(data.inputs.tensor)
    with pytest.raises(xb.TrainingError):
        xb.fit(model, data, learning_rate=1e30)
    assert torch.equal(model(data.inputs.tensor), before) and "accuracy" in model.validation


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        ({"classes": 4}, "model has 4 classes, but the data has 6"),
        ({"classes": [*CLASSES[:5], "spoted blue"]}, 'Did you mean "spoted blue"'),
        ({"concepts": ["spoted"]}, 'no labels for "spoted". Did you mean "spotted"'),
        ({"concepts": {"colour": ["red", "green", "bleu"]}}, '"blue".*Did you mean "bleu"'),
        ({"concepts": 4}, "4 concept slots, but the data has 5"),
    ],
)
def test_a_model_that_does_not_fit_the_data(wrap, message):
    model = xb.wrap_with_cem(nn.Identity(), **{"concepts": CONCEPTS, **wrap})
    with pytest.raises(xb.DataError, match=message):
        xb.fit(model, vector_data())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"randint": 2}, "from 0 to 1; got 2"),
        ({"schedule": "serial"}, "'sequential'"),
        ({"schedule": "sequential", "concept_weight": 0}, "trains none"),
        ({"augment": abs}, "needs finetune=True"),
        ({"augment": str, "finetune": True}, "returned str"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(xb.UsageError, match=message):
        xb.fit(vector_model(), vector_data(), **options)


def test_unlabelled_data_and_unwrapped_models():
    with pytest.raises(xb.DataError, match="No training input has a class"):
        xb.fit(vector_model(), xb.load_tensors(vectors()[0]))
    with pytest.raises(xb.UsageError, match="wrap_with_cem"):
        xb.fit(pixel_net(), vector_data())
