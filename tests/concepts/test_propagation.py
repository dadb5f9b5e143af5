"""Corrections that update other concepts, reasons that are measured, and denoised training."""

import copy
import dataclasses

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from toys import KINDS, propagating, species, vector_data, vector_model

import xbottleneck as xb
from xbottleneck.concepts.inquiry import Inquiry, Questions
from xbottleneck.concepts.propagation import count_rates
from xbottleneck.concepts.scaling import noise_in
from xbottleneck.data.schema import SlotLayout

NAN = torch.nan
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")


def untrained(kind, **options):
    model = propagating(vector_model(kind, **options)).eval()
    with torch.no_grad():
        for weight in model.head.parameters():
            weight *= 3
    model.mark_trained(True)
    return model


@pytest.fixture(scope="module")
def birds():
    data = species(3000, 256, noise=5, flags=26)
    model = xb.wrap_with_cem(nn.Identity(), data.concepts, embedding_size=4)
    return model, data, xb.fit(model, data, cache=False, epochs=15)


def test_rates_are_counted_by_hand():
    layout = SlotLayout(xb.Concepts(["spotted"]))
    labels, values = torch.tensor([0, 0, 1, 1, -1]), torch.tensor([[1], [1], [0], [NAN], [1]])
    rates = count_rates(layout, xb.Task(), 3, labels, values)[0, :, 0, 1]
    overall = (3 + 0.5) / (4 + 1)
    counted = torch.tensor([(2 + overall) / 3, overall / 2, overall])
    assert_close(rates, 0.98 * counted + 0.01)


def test_a_correction_shifts_the_other_concept_by_bayes_rule():
    model = xb.wrap_with_bottleneck(nn.Identity(), ["hooked", "broad"], "fuzzy", classes=2).eval()
    model(x := torch.zeros(1, 2))
    with torch.no_grad():
        for weight in model.head.parameters():
            weight.zero_()
        model.head.scorer.bias[1] = torch.tensor(3.0).log()
    model.concept_rates = torch.tensor([[[[0.1, 0.9], [0.2, 0.8]], [[0.9, 0.1], [0.6, 0.4]]]])
    first = 0.9 * 0.95 + 0.1 * 0.05  # the first class's probability, from an even start
    expected = 0.8 * first + 0.4 * (1 - first)
    odds = 3 * (expected / (1 - expected)) / (0.6 / 0.4)
    found = model.predict(x, {"hooked": True}, propagate=True).concepts
    assert found[0].tolist() == pytest.approx([1, odds / (1 + odds)])
    assert model.predict(x, {"hooked": True}).concepts[0].tolist() == pytest.approx([1, 0.75])


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_given_stays_and_nothing_moves_without_a_correction(kind):
    model, x = untrained(kind), torch.randn(4, 5)
    given = torch.full((4, 5), NAN)
    given[1, :3], given[2, 3], given[3] = torch.eye(3)[1], 1, torch.tensor([1.0, 0, 0, 1, 0])
    on, off = (model.predict(x, given, propagate=one) for one in (None, False))
    assert torch.equal(on.concepts[~given.isnan()], given[~given.isnan()])
    assert_close(on.logits[[0, 3]], off.logits[[0, 3]])
    assert (on.concepts - off.concepts)[1:3].abs().amax() > 0.01
    assert torch.equal(on.concept_logits, off.concept_logits)
    assert_close(model.predict(x[1:2], given[1:2]).logits, on.logits[1:2])


@pytest.mark.parametrize("propagate", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), ("cem", {"predictor": [8]}), ("cem", {"many_labels": True})],
)
def test_reversing_a_reason_moves_the_margin_by_its_effect(kind, options, propagate):
    model = untrained(kind, **options)
    for given in ({}, {"colour": "green"}, {"colour=red": 0, "idle": 0.7}):
        why = model.explain(x := torch.randn(5), given or None, propagate=propagate)

        def margin(changes, x=x, why=why):
            logits = model.predict(x[None], changes or None, propagate=propagate).logits[0].detach()
            if why.rival is None:
                return float(logits[why.prediction]) * (1 if why.present else -1)
            return float(logits[why.prediction] - logits[why.rival])

        assert why.margin == pytest.approx(margin(given), abs=1e-4)
        for reason in why.reasons:
            others = {name: one for name, one in given.items() if not name.startswith(reason.name)}
            after = margin(others | {reason.name: reason.alternative})
            assert reason.effect == pytest.approx(why.margin - after, abs=1e-3)
            assert reason.alternative != reason.value
        effects = [reason.effect for reason in why.reasons]
        assert effects == sorted(effects, reverse=True)
        if why.bias is not None:
            total = why.bias + why.residual + sum(why.contributions.values())
            assert total == pytest.approx(why.logit, abs=1e-4)


def test_the_rival_is_the_runner_up_unless_it_is_named():
    model, x = untrained("cem"), torch.randn(5)
    why = model.explain(x)
    first, second, *_, last = why.logits.argsort(descending=True).tolist()
    assert why.rival == second and model.explain(x, rival=first).rival == second
    named = model.explain(x, rival=model.classes[last])
    assert named.rival == last and named.margin > why.margin
    assert f"It leads {model.classes[last]} by {named.margin:.2f}" in str(named)
    with pytest.raises(xb.UsageError, match="takes no rival"):
        untrained("cem", many_labels=True).explain(x, rival=0)


def test_propagation_compiles_into_one_graph():
    model, x, given = untrained("cem"), torch.randn(2, 5), torch.tensor([[NAN] * 4 + [1.0]] * 2)
    compiled = torch.compile(lambda *a: model.predict(*a).logits, fullgraph=True, backend="eager")
    assert_close(compiled(x, given), model.predict(x, given).logits)


@pytest.mark.parametrize("kind", ["cem", "boolean", "fuzzy_logit"])
def test_a_policy_sees_what_predict_would_give(kind):
    model, x = untrained(kind), torch.randn(3, 5)
    answers, given = torch.tensor([[0.0, 1, 0, 1, 0]] * 3), torch.full((3, 5), NAN)
    given[0, 4] = 1
    questions, is_open = Questions.of(model.concepts, "concept"), torch.ones(3, 3, dtype=torch.bool)
    state = questions, is_open, given, torch.Generator(), None, model.task, model.propagation()
    found = Inquiry(model.head, model.encode(x), *state).logits_if(answers)
    for at, slots in enumerate(questions.slots):
        expected = model.predict(x, answers.where(slots & given.isnan(), given)).logits
        assert_close(found[:, at], expected, atol=1e-4, rtol=1e-4)


def test_fit_turns_it_on_where_concepts_go_together(birds):
    model, data, _ = birds
    on, off = (xb.intervention_curves(model, data, propagate=one) for one in (None, False))
    assert model.propagates and on.accuracy()[3] > off.accuracy()[3] + 0.03
    assert on.accuracy()[0] == off.accuracy()[0] and on.accuracy()[-1] == off.accuracy()[-1]
    why = model.explain(data.inputs[0], {"colour": "blue", "a": 1, "b": 0})
    before = model.explain(data.inputs[0])
    moved = {one.name for one in why if one.inferred}
    assert moved and not moved & {"colour", "a", "b"} and "inferred" in str(why)
    assert all(why[name].probabilities != before[name].probabilities for name in moved)
    assert not any(one.inferred for one in before)


def test_fit_leaves_it_off_where_concepts_are_independent():
    model = vector_model()
    xb.fit(model, vector_data(noise=0.5), epochs=10, cache=False)
    assert not model.propagates


def test_an_own_loop_asks_for_it_in_one_call():
    data = species(3000, noise=5, flags=26)
    model = xb.wrap_with_bottleneck(nn.Identity(), data.concepts, "fuzzy", classes=12)
    rows = data.rows("train")
    model(x := data.inputs.batch(rows.tolist(), None))
    loss, optimizer = xb.ConceptLoss(model), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss(x, data.labels[rows], data.concept_values[rows]).backward()
        optimizer.step()
    with pytest.raises(xb.UsageError, match="fit_propagation"):
        model.predict(x, {"a": 1}, propagate=True)
    before = model.predict(x, {"a": 1}).logits
    assert model.fit_propagation(data) and model.training
    assert torch.equal(model.predict(x, {"a": 1}, propagate=False).logits, before)
    assert not torch.allclose(model.predict(x, {"a": 1}).logits, before)


def test_it_survives_saving_a_state_dict_and_onnx(birds, tmp_path):
    model, data, _ = birds
    x, given = data.inputs.batch([0, 1, 2], None), torch.full((3, 29), NAN)
    given[0, 3], given[1, 0] = 1, 0
    expected = model.predict(x, given)
    fresh = xb.wrap_with_cem(nn.Identity(), data.concepts, embedding_size=4).eval()
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    fresh.load_state_dict(load_file(tmp_path / "state.safetensors"))
    for one in (fresh, xb.load(xb.save(model, tmp_path / "saved"), backbone=nn.Identity())):
        assert torch.equal(one.predict(x, given).logits, expected.logits)
    session = onnxruntime.InferenceSession(xb.export(model, tmp_path / "model.onnx"))
    logits, concepts = session.run(None, {"input": x.numpy(), "corrections": given.numpy()})
    assert_close(torch.tensor(logits), expected.logits, atol=1e-3, rtol=0)
    assert_close(torch.tensor(concepts), expected.concepts, atol=1e-4, rtol=0)


def test_weights_from_a_model_with_neither_part_replace_both(birds):
    model, data, _ = birds
    plain = xb.wrap_with_cem(nn.Identity(), data.concepts, classes=12, embedding_size=4).eval()
    plain(x := data.inputs.batch([0], None))
    (model := copy.deepcopy(model)).load_state_dict(plain.state_dict())
    assert torch.equal(model.predict(x, {"a": 1}).logits, plain.predict(x, {"a": 1}).logits)


def test_noise_is_the_residual_of_a_fit_without_that_row():
    known, features = torch.randn(12, 3), torch.randn(12, 4)
    known -= known.mean(0)
    weights = torch.linalg.solve(known[1:].T @ known[1:] + torch.eye(3), known[1:].T @ features[1:])
    assert_close(noise_in(features, known)[0], features[0] - known[0] @ weights)


def test_wide_features_are_denoised_and_never_stop_early(birds):
    model, _, history = birds
    assert model.scaler.whitener is not None and history.best["joint"].epoch == 15
    for narrow, kind in ((species(240), "cem"), (species(240, 256), "fuzzy")):
        other = xb.wrap_with_bottleneck(nn.Identity(), narrow.concepts, kind)
        xb.fit(other, narrow, epochs=1, cache=False)
        assert other.scaler.whitener is None
    with pytest.raises(xb.UsageError, match="needs a frozen backbone"):
        xb.fit(other, narrow, denoise=True, recipe="published")


def test_denoising_takes_missing_labels_and_a_multi_label_task():
    data = species(480, 256, noise=0.3)
    values, labels = data.concept_values.clone(), data.concept_values[:, 5:].long()
    values[::2], labels[::3, 0] = NAN, -1
    many = xb.load_tensors(data.inputs.batch(list(range(480)), None), labels, many_labels=True)
    many = dataclasses.replace(many, concepts=data.concepts, concept_values=values)
    model = xb.wrap_with_cem(nn.Identity(), data.concepts, embedding_size=4)
    xb.fit(model, many, epochs=10, cache=False)
    assert model.scaler.whitener is not None
    assert xb.evaluate(model, many, "accuracy")["accuracy"] > 0.95
