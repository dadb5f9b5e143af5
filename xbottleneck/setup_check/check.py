"""`check_setup`: settle what a checkpoint does not record, or refuse to go on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch
from scipy import stats

from xbottleneck.backbone import Backbone, Preprocessing
from xbottleneck.backbone.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.backbone.declaration import (
    ASSUMED,
    DECLARED,
    FOUND,
    PREPROCESSING,
    STORED,
    Origins,
)
from xbottleneck.backbone.preprocessing import Decoding
from xbottleneck.backbone.probing import evaluating, probe_input
from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError, SetupError
from xbottleneck.base.progress import Bar, progress_bar
from xbottleneck.base.text import quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.task import are_unnamed
from xbottleneck.setup_check.labels import Labels, Order, Skill, with_own_names
from xbottleneck.setup_check.runs import Candidate, Runs, Space, decodings
from xbottleneck.setup_check.search import SAMPLES, Found, Search, errors_above

_USUAL_PASSES = 2500

# The chance of a false alarm that each test allows.
SIGNIFICANCE = 0.01
# By how much accuracy must be higher for one set-up to be far better than another.
FAR_BETTER = 0.15
# The accuracy that shows two classes to be swapped, or a head that is to be replaced to be trained.
LEAST_RIGHT = 0.75
_FEWEST_ROWS, _MOST_ROWS, _ROWS_FOR_A_CLASS = 64, 4000, 4
# A decoding is searched for with the rest if it changes this share of the files; else afterwards.
_COMMON = 0.25
# The origins of the values that the first search leaves alone.
_SAID = (DECLARED, STORED)
_FLAGS = (
    "Say how it was trained, with --transform FILE.py:NAME; or with --input-size, --resize, "
    "--mean, --std, --classes and --weights. In Python, use xb.declare."
)
_INSIST = "To go on regardless, pass --no-check, or check=False to xb.declare."


def check_setup(
    backbone: Backbone,
    names: Sequence[str],
    data: Data,
    device: DeviceLike,
    progress: bool,
    keeps_head: bool = True,
) -> tuple[list[str], Data]:
    """Set a backbone up as its labelled images bear out, or raise a `SetupError`.

    A backbone is set up only once. Returns its outputs' names, and the data as it reads them.

    Args:
        names: Those that the outputs have so far.
        keeps_head: False if the model's own head is to be replaced. That head may be untrained, so
            nothing is refused, and only a set-up in which it answers well is adopted.
    """
    if not backbone.origins.is_settled:
        if not are_unnamed(names) and "classes" not in backbone.origins.of:
            backbone.origins = backbone.origins.updated({"classes": DECLARED})
        bar = progress_bar("Checking the set-up", _USUAL_PASSES, progress)
        with placed(backbone, device), bar as passes:
            settled = parallel.from_first(
                lambda: Check(backbone, names, data, passes).settle(keeps_head)
            )
        if settled.weights is not None and (file := backbone.source.declared.checkpoint):
            backbone.net.load_state_dict(file.others[settled.weights], strict=False)
        if settled.pipeline is not None:
            backbone.adopt(settled.pipeline)
        backbone.origins = settled.origins.updated(is_settled=True)
        backbone.decoding, names = settled.decoding, settled.names or names
    data = data.read_by(backbone)
    _remember_decoding(backbone, data)
    return list(names), with_own_names(data, names)


def check_classifier(
    classifier: FrozenClassifier, data: Data, device: DeviceLike, progress: bool
) -> Data:
    """`check_setup`, if the user's own head decides. The classifier must be a private copy."""
    backbone, is_one_label = classifier.backbone, classifier.label is not None
    if not classifier.has_own_head:
        backbone.origins = backbone.origins.updated(is_settled=True)
    known = (backbone.source.class_names() or []) if is_one_label else classifier.names
    names, data = check_setup(backbone, known, data, device, progress)
    classifier.names = classifier.names if is_one_label else names
    return data


def take_setup(classifier: FrozenClassifier, result: ClassifierHolder) -> None:
    """Run as a result of the same weights does, and take its class names if there are none."""
    classifier.backbone.take_setup(result.backbone)
    if are_unnamed(classifier.names):
        classifier.names = result.classes


def _remember_decoding(backbone: Backbone, data: Data) -> None:
    """A model reads later files, even one at a time, as it read these."""
    files = data.inputs
    if not isinstance(files, ImageFiles):
        return
    backbone.decoding = files.decoding
    origins, is_ambiguous = {}, any(one.is_ambiguous for one in files.facts.values())
    if files.stated.mode or is_ambiguous:
        origins["decoding"] = DECLARED if files.stated.mode else backbone.origins["decoding"]
    if files.bit_depth:
        earlier = backbone.origins.of.get("bit_depth", FOUND)
        origins["bit_depth"] = DECLARED if files.stated.bit_depth else earlier
    backbone.origins = backbone.origins.updated(origins)


class Settled(NamedTuple):
    """What the first process found, in plain values that it can send to the others.

    Attributes:
        pipeline: None if it is unchanged, and likewise
        names: of the outputs.
    """

    origins: Origins
    decoding: Decoding
    pipeline: Preprocessing | None = None
    weights: str | None = None
    names: list[str] | None = None


class _Result(NamedTuple):
    found: Found
    order: Order
    skill: Skill

    @property
    def beats_guessing(self) -> bool:
        return self.skill.p_value() < SIGNIFICANCE


class Check:
    """It leaves the backbone as it was."""

    def __init__(self, backbone: Backbone, names: Sequence[str], data: Data, bar: Bar) -> None:
        self.backbone, self.origins, self.names = backbone, backbone.origins, list(names)
        self.declared, self.data = backbone.source.declared, data.read_by(backbone)
        inputs = self.data.inputs
        decoding = inputs.decoding if isinstance(inputs, ImageFiles) else backbone.decoding
        self.first = Candidate(backbone.preprocessing, decoding)
        self.runs = Runs(backbone, inputs, bar)

    @cached_property
    def labels(self) -> Labels:
        backbone = self.backbone
        x = probe_input(self.data.inputs.shape(backbone.preprocessing)).to(backbone.device)
        with torch.no_grad(), evaluating(backbone):
            count = max(backbone.logits(x).shape[1], 2)
        data = with_own_names(self.data, self.names)
        return Labels(data, self.names, count, backbone.many_labels)

    @cached_property
    def rows(self) -> list[int]:
        """Those that accuracy is measured on. An open order needs every class among them."""
        wanted = _ROWS_FOR_A_CLASS * len(self.labels.classes) * self.labels.is_open
        return self.labels.balanced_rows()[: min(max(wanted, _FEWEST_ROWS), _MOST_ROWS)]

    def settle(self, keeps_head: bool) -> Settled:
        if reason := self._why_unchecked(keeps_head):
            return self._unchecked(reason, keeps_head)
        if not keeps_head:
            return self._for_new_head()
        result = self._result(self.first, _SAID)
        if not (result.beats_guessing and result.skill.accuracy > 1 - FAR_BETTER):
            result = self._beside_others(result)
        if not result.beats_guessing:
            # A weak model needs more images to show what it can do.
            self.rows = self.labels.balanced_rows()[: max(len(self.rows), SAMPLES[-1])]
            result = self._scored(result.found)
        self._refuse_if_wrong(result)
        return self._settled(result, self._rare_decoding(result))

    def _why_unchecked(self, keeps_head: bool) -> str | None:
        if not self.declared.check:
            return "the check was turned off"
        if not self.data.is_labelled("all"):
            return "the images have no labels"
        if not keeps_head and (not self.backbone.source.class_count() or not self.labels.orders):
            return "the model has no head for these classes"
        if not self.labels.orders:
            return "the data's classes are not the model's"
        is_enough = self.rows and self.labels.perfect(self.rows).p_value() < SIGNIFICANCE**2
        return None if is_enough else "too few images or classes have labels"

    def _unchecked(self, reason: str, takes_names: bool = False) -> Settled:
        origins, names = self.origins.updated(check=f"Unchecked: {reason}."), None
        if takes_names and self.data.classes and self.labels.is_open:
            order = self.labels.orders[0]
            if self.declared.check and self.rows:
                logits = self.runs.answers(self.first, self.rows).logits
                order = self.labels.best_order(logits, self.rows, self.labels.orders)
            names = self.labels.names_in(order)
        return Settled(origins, self.backbone.decoding, names=names)

    def _for_new_head(self) -> Settled:
        search = self._search(self.first, _SAID, None)
        hopeful = self._scored(Found(search.lowest_loss(self.first)))
        if not hopeful.beats_guessing or hopeful.skill.accuracy < LEAST_RIGHT:
            return self._unchecked("the model's own head has not learnt these classes")
        result = self._result(self.first, _SAID)
        settled = self._settled(result, self._rare_decoding(result))
        return settled._replace(names=None)

    def _search(self, first: Candidate, fixed: Sequence[str], order: Order | None) -> Search:
        """``fixed`` are the origins of the values that must stay."""
        inputs, space = self.data.inputs, None
        kept = [name for name in PREPROCESSING if self.origins[name] in fixed]
        if inputs.tensor_shape is None and isinstance(first.pipeline, Preprocessing):
            space = Space(first.pipeline, kept, [self.runs.item(first, r) for r in self.rows[:16]])
        return Search(self.runs, self.labels, space, self._search_decodings, order)

    @property
    def _search_decodings(self) -> list[Decoding]:
        files = len(getattr(self.data.inputs, "facts", ()))
        return self._decodings if len(self._ambiguous_rows) >= _COMMON * files else []

    @cached_property
    def _decodings(self) -> list[Decoding]:
        return decodings(self.data.inputs, self.first.decoding, self.declared.decoding)

    @cached_property
    def _ambiguous_rows(self) -> list[int]:
        facts = getattr(self.data.inputs, "facts", {})
        return [row for row in self.labels.rows() if row in facts and facts[row].is_ambiguous]

    def _result(self, first: Candidate, fixed: Sequence[str]) -> _Result:
        """A rough preprocessing shows the class order, and with that the search is made again."""
        rough = self._scored(Found(self._search(first, fixed, None).explore(first)[0]))
        return self._scored(self._search(first, fixed, rough.order).find(first))

    def _scored(self, found: Found) -> _Result:
        """In the likely order that fits best; or in any other, if that fits clearly better."""
        labels, rows = self.labels, self.rows
        logits = self.runs.answers(found.best, rows).logits
        order = labels.best_order(logits, rows, labels.orders)
        other = labels.any_order(logits, rows) or order
        skill = labels.skill(logits, rows, other)
        # Of so many orders, one is sure to fit a little.
        if other != order and skill.accuracy - skill.chance > FAR_BETTER:
            many = self._many_rows
            more = self.runs.answers(found.best, many).logits
            order = labels.best_order(more, many, labels.orders)
            other = labels.any_order(more, many) or order
            is_better = _is_better(
                labels.skill(more, many, other), labels.skill(more, many, order), 0
            )
            order = other if is_better else order
        return _Result(found, order, labels.skill(logits, rows, order))

    @cached_property
    def _many_rows(self) -> list[int]:
        """Enough to tell two swapped classes from two that are confused."""
        count = 6 * _ROWS_FOR_A_CLASS * len(self.labels.classes)
        return self.labels.balanced_rows()[: min(max(count, _FEWEST_ROWS), _MOST_ROWS)]

    def _is_sure_of_order(self, result: _Result) -> bool:
        """Whether each half of the images gives it, by itself."""
        labels, rows = self.labels, self._many_rows
        if len(labels.classes) == 2 and result.skill.accuracy < LEAST_RIGHT:
            return False
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        answers = (self.runs.answers(result.found.best, half).logits for half in halves)
        return set(map(labels.any_order, answers, halves)) == {result.order}

    def _beside_others(self, result: _Result) -> _Result:
        """Try the checkpoint's other weights, and the usual values for stored and declared ones."""
        file, first = self.declared.checkpoint, self.first
        for name in file.others if file else ():
            start = replace(first, weights=name)
            if other := self._far_better(start, _SAID, result):
                if self.origins["weights"] == DECLARED:
                    self._refuse_declared(result, other, f"the weights {name}")
                result = self._result(start, _SAID)
        if self.data.inputs.tensor_shape is not None:
            return result
        start = replace(first, pipeline=self._plain(), weights=result.found.best.weights)
        origins = {self.origins[name] for name in PREPROCESSING}
        if STORED in origins and self._far_better(start, [DECLARED], result):
            result = self._result(start, [DECLARED])
        if DECLARED in origins and (other := self._far_better(start, [], result)):
            self._refuse_declared(result, other, self._text(other.found.best))
        return result

    def _far_better(self, start: Candidate, fixed: Sequence[str], than: _Result) -> _Result | None:
        try:
            other = self._scored(Found(self._search(start, fixed, None).lowest_loss(start)))
        except DataError:  # the model takes only what its own transform makes
            return None
        return (
            other
            if other.beats_guessing and _is_better(other.skill, than.skill, FAR_BETTER)
            else None
        )

    def _plain(self) -> Preprocessing:
        own = self.first.pipeline
        if isinstance(own, Preprocessing):
            return own
        channels, height, width = self.data.inputs.shape(own)
        return own.nearest or Preprocessing((channels, height, width))

    def _refuse_declared(self, result: _Result, other: _Result, change: str) -> NoReturn:
        raise SetupError(
            f"As declared, the model is right on {result.skill.accuracy:.0%} of {len(self.rows)} "
            f"labelled images. It is right on {other.skill.accuracy:.0%} with {change}. Check what "
            f"you declared. {_INSIST}"
        )

    def _refuse_if_wrong(self, result: _Result) -> None:
        found, order, skill = result
        score = f"right on {skill.accuracy:.0%} of {len(self.rows)} labelled images"
        if not result.beats_guessing:
            raise SetupError(
                "The model does no better than guessing under any set-up that was tried. At best "
                f"it is {score}, where guessing gets {skill.chance:.0%}. Check that these are its "
                f"weights and its kind of images. {_FLAGS} {_INSIST}"
            )
        is_likely = order in self.labels.orders
        if not (is_likely or (self.labels.is_open and self._is_sure_of_order(result))):
            own = "any usual one" if self.labels.is_open else "their names say"
            raise SetupError(
                f"The model's outputs seem to be in another order than {own}. As "
                f"{quote_all(self.labels.names_in(order))}, it is {score}. Name the outputs in "
                f"order, with --classes FILE or xb.declare. {_INSIST}"
            )
        if found.rival is not None and found.is_tie:
            raise SetupError(
                "The images do not show how the model was trained. Neither of these can be "
                f"ruled out, yet they differ in {found.disagreement:.0%} of their decisions:\n"
                f"  {self._text(found.best)}\n  {self._text(found.rival)}\n{_FLAGS} {_INSIST}"
            )

    def _text(self, candidate: Candidate) -> str:
        mode, depth = candidate.decoding.mode or "viewer", candidate.decoding.bit_depth
        decoding = f" --decoding {mode}" + f" --bit-depth {depth}" * bool(depth)
        return candidate.flags + decoding * (len(self._search_decodings) > 1)

    def _rare_decoding(self, result: _Result) -> Candidate:
        """On just the files that loaders read differently, which a sample may have missed."""
        best, rows = result.found.best, self._ambiguous_rows[:_FEWEST_ROWS]
        if not rows:
            return best
        others = self.runs.run([best, *(replace(best, decoding=d) for d in self._decodings)], rows)
        logits = {one: self.runs.answers(one, rows).logits for one in others}
        losses = {one: self.labels.losses(own, rows, result.order) for one, own in logits.items()}
        lowest = min(others, key=lambda one: float(losses[one].mean()))
        return lowest if errors_above(losses[best], losses[lowest]) > 2 else best

    def _settled(self, result: _Result, best: Candidate) -> Settled:
        first, (_, rival, disagreement, _), labels = self.first, result.found, self.labels
        origins = {}
        for name in PREPROCESSING:
            own, other = (getattr(one.pipeline, name, None) for one in (first, best))
            is_borne_out = rival is None or getattr(rival.pipeline, name, None) == other
            if own != other or (self.origins[name] == ASSUMED and is_borne_out):
                origins[name] = FOUND
        if best.weights:
            origins["weights"] = FOUND
        if best.decoding.mode != first.decoding.mode:
            origins["decoding"] = FOUND
        check = f"Checked on {len(self.rows)} labelled images: {result.skill.accuracy:.0%} right."
        if rival is not None:
            check += (
                f" It is not certain: {self._text(rival)} fits too, and changes "
                f"{disagreement:.0%} of the decisions."
            )
        names = None
        if labels.is_open:
            origins["classes"] = FOUND
            names = labels.names_in(result.order)
        if result.order not in labels.orders and len(labels.classes) == 2:
            check += " If the classes are the other way round, the model is wrong on as many."
        weights = best.weights or self.origins.weights
        changed = best.pipeline if best.pipeline != first.pipeline else None
        assert changed is None or isinstance(changed, Preprocessing)
        return Settled(
            self.origins.updated(origins, weights=weights, check=check),
            best.decoding if best.decoding != first.decoding else self.backbone.decoding,
            changed,
            best.weights,
            names,
        )


def _is_better(first: Skill, second: Skill, least: float) -> bool:
    """Whether the first is right on more of the same labels than luck explains, and by so much."""
    gained, lost = (int((a.right & ~b.right).sum()) for a, b in ((first, second), (second, first)))
    is_real = stats.binom.sf(gained - 1, gained + lost, 0.5) < SIGNIFICANCE
    return bool(is_real) and first.accuracy - second.accuracy >= least
