"""A wrapped model and its loss among PyTorch's and timm's usual tools."""

import copy

import homemade
import lightning
import pytest
import timm
import torch
from looping import TRANSFORM, looped, run, tensors
from timm.data import Mixup, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from toys import CLASSES, CONCEPTS, pixel_net, vector_model, vectors

import xbottleneck as xb


@pytest.fixture(scope="module")
def leaky():
    """The input gives the class away, so only the loss's own terms make corrections count."""
    x, labels, concepts = vectors(600)
    return torch.cat([x, 3 * functional.one_hot(labels).repeat(1, 4)], 1), labels, concepts


def on_vectors(batch):
    model = xb.wrap_with_cem(nn.Identity(), CONCEPTS, classes=CLASSES)
    model(batch[0][:2])
    return model


def steered(model, batch):
    """How often it names the class of another input's concepts."""
    x, labels, concepts = batch
    return (model.predict(x, concepts.roll(1, 0)).logits.argmax(1) == labels.roll(1)).float().mean()


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.loss = xb.ConceptLoss(model)

    def training_step(self, batch):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|eval mode)")
@pytest.mark.parametrize("is_in_eval_mode", [False, True])
def test_lightning_teaches_it_to_follow_corrections(leaky, is_in_eval_mode):
    model = on_vectors(leaky)
    model = model.eval() if is_in_eval_mode else model
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        max_epochs=8, enable_checkpointing=False, accelerator="cpu", **quiet
    )
    rows = torch.utils.data.TensorDataset(*leaky)
    trainer.fit(Module(model), torch.utils.data.DataLoader(rows, 32, shuffle=True))
    control = on_vectors(leaky)
    run(xb.ConceptLoss(control, randint=0, swap=0), leaky, 150, size=32)
    assert steered(model, leaky) > 0.97 and steered(control, leaky) < 0.6


@pytest.mark.parametrize("finetune", [False, True])
def test_it_starts_in_training_mode_and_only_finetuning_moves_the_backbone(shapes_data, finetune):
    net = pixel_net()
    model = looped(net, shapes_data, finetune=finetune)
    before, after = net.state_dict(), model.backbone.net.state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert model.training and model.head.training
    assert moved == (set(before) - {"fc.weight", "fc.bias"} if finetune else set())


def test_layers_that_the_user_froze_stay_frozen_and_fit_follows_the_wrapper(shapes_data):
    net = pixel_net()
    net.layer1.requires_grad_(False)
    model = xb.wrap_with_cem(net, shapes_data.concepts, input_size=32, finetune=True)
    frozen = {
        n.partition(".")[0] for n, w in model.backbone.net.named_parameters() if not w.requires_grad
    }
    assert frozen == {"layer1", "fc"}
    xb.fit(model, shapes_data, epochs=1, progress=False)
    assert not torch.equal(model.backbone.net.bn1.weight, net.bn1.weight) and not model.training


def test_files_and_no_grad_never_use_a_batchs_statistics(shapes_data):
    model = looped(pixel_net(), shapes_data, finetune=True, preprocessing=TRANSFORM)
    x = tensors(shapes_data)[0][:3]
    expected = copy.deepcopy(model).eval()(x)
    assert_close(model.predict(shapes_data.paths[:3]).logits, expected)
    with torch.no_grad():
        assert_close(model.predict(x).logits, expected)
    assert model.backbone.net.training


def test_no_call_of_ours_trains_a_model_that_is_left_in_training_mode(shapes_data, tmp_path):
    model = looped(pixel_net(), shapes_data, finetune=True, preprocessing=TRANSFORM)
    before, quiet = copy.deepcopy(model.state_dict()), {"progress": False}
    expected = copy.deepcopy(model).eval()(tensors(shapes_data)[0]).argmax(1) == shapes_data.labels
    scores = xb.evaluate(model, shapes_data, "accuracy", split="all", **quiet)
    model.explain(shapes_data.paths[:2], **quiet)[0].plot(tmp_path / "why.png")
    xb.intervention_curves(model, shapes_data, repeats=1, **quiet)
    xb.concept_neighbours(model, shapes_data, "colour", shapes_data.paths[0], **quiet)
    xb.attribute(model, shapes_data.paths[0], "gradcam")
    xb.save(model, tmp_path / "model")
    assert scores["accuracy"] == pytest.approx(expected.float().mean().item())
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(part.training for part in model.modules())


def test_the_terms_sum_to_the_loss_and_match_torchs_own():
    model, (x, labels, concepts) = vector_model(), vectors(8)
    loss = xb.ConceptLoss(model, concept_weight=2, randint=0)
    total, logits = loss(x, labels, concepts), model.predict(x).concept_logits
    own = functional.cross_entropy(logits[:, :3], concepts[:, :3])
    own = own + 2 * functional.binary_cross_entropy_with_logits(logits[:, 3:], concepts[:, 3:])
    assert_close(sum(loss.terms.values()), total.detach())
    assert_close(loss.terms["concepts"], 2 * own.detach() / 3)
    assert_close(loss.terms["classes"], functional.cross_entropy(model(x), labels).detach())
    assert loss.terms["swap"] > 0 and not any(one.requires_grad for one in loss.terms.values())


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (2, lambda c: 2 * c - 1, "is -1. Values run from 0 to 1, with NaN"),
        (2, lambda c: c.index_fill(1, torch.tensor(4), -1), '"idle" is -1'),
        (2, lambda c: torch.ones_like(c), '"colour" sum to 3'),
        (2, lambda c: c[:, 2:], "needs 8×5 concepts"),
        (1, lambda y: y + 0.5, r"There is a label \d.5"),
        (1, lambda y: y * 0 - 100, "There is a label -100"),
        (1, lambda y: y * 0 + 6, "There is a label 6"),
        (1, lambda y: torch.ones(8, 6), "many_labels=True"),
    ],
)
def test_impossible_labels_are_refused(part, change, message):
    batch = list(vectors(8))
    batch[part] = change(batch[part])
    with pytest.raises(xb.DataError, match=message):
        xb.ConceptLoss(vector_model())(*batch)


def test_mixups_labels_give_torchs_own_loss(shapes_data):
    model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, classes=shapes_data.classes)
    x, labels, concepts = (part[::9].clone() for part in tensors(shapes_data))
    x, soft = Mixup(1.0, num_classes=model.num_classes)(x, labels)
    loss = xb.ConceptLoss(model, randint=0)
    loss(x, soft, 0.7 * concepts + 0.3 * concepts.flip(0)).backward()
    assert_close(loss.terms["classes"], functional.cross_entropy(model(x), soft).detach())


def test_soft_labels_of_a_multi_label_model_are_not_rounded():
    model, (x, _, concepts) = vector_model(many_labels=True), vectors(8)
    loss, soft = xb.ConceptLoss(model, randint=0), torch.rand(8, 6)
    loss(x, soft, concepts)
    expected = functional.binary_cross_entropy_with_logits(model(x), soft)
    assert_close(loss.terms["classes"], expected.detach())


def with_autocast(model):
    loss = xb.ConceptLoss(model)
    loss.forward = torch.autocast("cpu", torch.bfloat16)(loss.forward)
    return loss


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda m: xb.ConceptLoss(torch.compile(m, backend="aot_eager", fullgraph=True)), 1e-4),
        (lambda m: torch.compile(xb.ConceptLoss(m), backend="eager"), 1e-4),
        (lambda m: xb.ConceptLoss(nn.DataParallel(m)), 1e-4),
        (with_autocast, 0.05),
    ],
    ids=["compiled model", "compiled loss", "DataParallel", "autocast"],
)
def test_torchs_wrappers_give_the_plain_losses(shapes_data, make, tolerance):
    names = {"concepts": shapes_data.concepts, "classes": shapes_data.classes}
    model, losses = xb.wrap_with_cem(homemade.small_convnext(), **names, finetune=True), []
    for one, wrap in ((copy.deepcopy(model), xb.ConceptLoss), (model, make)):
        torch.manual_seed(0)
        losses.append(run(wrap(one), tensors(shapes_data)))
    assert losses[1] == pytest.approx(losses[0], rel=tolerance)
    assert model.backbone.input_shape == (3, 32, 32) and not model.validation["untaught"]


@pytest.mark.parametrize("make", [pixel_net, lambda: nn.Sequential(pixel_net()), homemade.cnn])
def test_a_replica_runs_its_own_weights(make):
    """This is how DataParallel copies a model, which it does only with several GPUs."""
    model, x = xb.wrap_with_cem(make(), 2, input_size=32).eval(), torch.randn(2, 3, 32, 32)
    other = copy.deepcopy(model)
    next(other.parameters()).data.neg_()

    def replicate(module, weights):
        replica = module._replicate_for_data_parallel()
        vars(replica).update(weights._parameters)
        pairs = zip(module.named_children(), weights.children(), strict=True)
        replica._modules = {name: replicate(own, theirs) for (name, own), theirs in pairs}
        return replica

    assert_close(replicate(model, other)(x), other(x))
    assert not torch.allclose(model(x), other(x))


AVERAGES = {
    "equal": lambda m: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    "with buffers": lambda m: AveragedModel(m, None, None, get_ema_multi_avg_fn(0.9), True),
    "timm": lambda m: ModelEmaV3(m, 0.9),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_a_moving_average_is_a_whole_model(shapes_data, kind):
    model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, classes=shapes_data.classes)
    average, loss, batch = AVERAGES[kind](model), xb.ConceptLoss(model), tensors(shapes_data)
    update = average.update if kind == "timm" else average.update_parameters
    run(loss, batch)
    for _ in range(120):  # the average of a model that stands still is that model
        update(model)
    ours, theirs = (one.predict(batch[0][:4], {"colour": "red"}) for one in (average.module, model))
    assert_close(vars(ours), vars(theirs), atol=1e-3, rtol=0)
    assert "mean nothing" not in str(average.module.explain(batch[0][0], maps=False))
    with pytest.raises(xb.UsageError, match="trained on tensors"):
        average.module.predict(shapes_data.paths[0])


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_timm_finds_the_bare_models_config_and_parameter_groups(name):
    net = timm.create_model(name)
    net.pretrained_cfg |= {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    model = xb.wrap_with_cem(net, 3, finetune=True)
    assert resolve_model_data_config(model) == resolve_model_data_config(net)

    def settings(module):
        optimizer = create_optimizer_v2(module, "adamw", 0.1, 0.05, layer_decay=0.5)
        names = {weight: n.removeprefix("backbone.net.") for n, weight in module.named_parameters()}
        groups = optimizer.param_groups
        return {names[w]: (g["lr_scale"], g["weight_decay"]) for g in groups for w in g["params"]}

    ours, bare = settings(model), settings(net)
    assert {own for n, own in ours.items() if n not in bare} == {(1, 0.05), (1, 0)}
    assert {n: own for n, own in ours.items() if n in bare}.items() < bare.items()
    assert set(ours.values()) == set(bare.values())


def test_timms_config_follows_what_was_declared():
    config = resolve_model_data_config(xb.wrap_with_cem(pixel_net(), 2, preprocessing=TRANSFORM))
    assert (config["input_size"], config["crop_mode"]) == ((3, 32, 32), "squash")
    assert config["mean"] == pytest.approx([0.3] * 3)


@pytest.mark.parametrize(
    ("teach", "untaught"),
    [
        (lambda m, x, y, c: functional.cross_entropy(m(x), y), "any concept"),
        (lambda m, x, y, c: functional.cross_entropy(m.predict(x).logits, y), "any concept"),
        (lambda m, x, y, c: xb.ConceptLoss(m)(x, y), "any concept"),
        (
            lambda m, x, y, c: xb.ConceptLoss(m)(x, y, c.index_fill(1, torch.tensor(4), torch.nan)),
            "idle",
        ),
        (lambda m, x, y, c: xb.ConceptLoss(m)(x, y, c), None),
        (lambda m, x, y, c: functional.binary_cross_entropy(m.predict(x).concepts, c), None),
        (lambda m, x, y, c: functional.mse_loss(m.predict(x).concept_logits, c), None),
    ],
)
def test_concepts_that_no_loss_taught_are_said_to_mean_nothing(teach, untaught):
    model, again, batch = vector_model(), vector_model(), vectors(8)
    teach(model, *batch).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    again.load_state_dict(model.state_dict())
    expected = [f"Training taught nothing about {untaught}, so those values mean nothing."]
    for one in (model, again):
        notes = one.explain(batch[0][0]).notes
        assert [note for note in notes if "taught" in note] == expected * bool(untaught)


def test_the_figures_of_fit_lapse_when_a_loop_trains_on(trained, shapes_data):
    x, labels, concepts = next(iter(torch.utils.data.DataLoader(shapes_data.dataset(trained), 8)))
    trained.train()(x)
    assert trained.explain(x[0], maps=False).validation_accuracy is not None
    run(xb.ConceptLoss(trained), (x, labels, concepts))
    explanation = trained.explain(shapes_data.paths[0], maps=False)
    assert explanation.validation_accuracy is None and "mean nothing" not in str(explanation)


def test_a_data_set_in_another_order_than_the_model_is_refused(shapes_data):
    concepts, classes = list(shapes_data.concepts), shapes_data.classes
    for name, changed in {"concepts": concepts[::-1], "classes": classes[::-1]}.items():
        model = xb.wrap_with_cem(pixel_net(), **{"concepts": concepts, name: changed})
        with pytest.raises(xb.DataError, match=f"its {name} in the order"):
            shapes_data.dataset(model)
