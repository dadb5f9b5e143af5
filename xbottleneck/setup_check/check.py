"""`check_setup`: find the settings that a checkpoint does not record, or raise an error."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import SetupError, UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.text import quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.models import Backbone, Preprocessing
from xbottleneck.models.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.models.declaration import (
    ASSUMED,
    DECLARED,
    FOUND,
    PREPROCESSING,
    STORED,
    Origins,
)
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.task import are_unnamed
from xbottleneck.setup_check.contest import (
    FAR_BETTER,
    GIVEN,
    LEAST_ACCURACY,
    SIGNIFICANCE,
    ScoredSetup,
    SetupComparison,
    is_better,
)
from xbottleneck.setup_check.labels import with_own_names
from xbottleneck.setup_check.normalisation import require_normalised
from xbottleneck.setup_check.runs import Candidate, change_model
from xbottleneck.setup_check.search import SAMPLES, BestSetup

_USUAL_PASSES = 2500
_DECLARE_HINT = (
    "Say how it was trained, with --transform FILE.py:NAME; or with --input-size, --resize, "
    "--mean, --std, --channel-order, --classes and --weights. In Python, use xb.declare."
)
_SKIP_HINT = "To skip this check, pass --no-check, or check=False to xb.declare."
_ASK_FOR_TRANSFORM_INPUT = (
    "A checkpoint does not record whether the model was built with transform_input, and {}. Pass "
    "--transform-input if it began from torchvision's pretrained weights, which turn that on, or "
    "--no-transform-input if it was built without them."
)


def check_setup(
    backbone: Backbone,
    names: Sequence[str],
    data: Data,
    device: DeviceLike,
    progress: bool,
    keeps_head: bool = True,
) -> tuple[list[str], Data]:
    """Give a backbone the set-up that its labelled images support, or raise a `SetupError`.

    A set-up is the preprocessing, decoding, weights and class order. A backbone is checked only
    once. Returns the names of its outputs, and the data as the backbone decodes it.

    Args:
        names: The current names of the outputs.
        keeps_head: False if the model's own head will be replaced. That head may be untrained, so
            low accuracy is not an error. A set-up is then adopted only if the head is accurate.
    """
    if not backbone.origins.is_settled:
        if not are_unnamed(names) and "classes" not in backbone.origins.of:
            backbone.origins = backbone.origins.updated({"classes": DECLARED})
        bar = progress_bar("Checking preprocessing", _USUAL_PASSES, progress)
        with placed(backbone, device), bar as passes:
            settled = parallel.from_first(
                lambda: SetupCheck(backbone, names, data.read_by(backbone), passes).settle(
                    keeps_head
                )
            )
        change_model(backbone, settled.weights, settled.origins.transform_input)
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
    """Run `check_setup` if the user's own head predicts. ``classifier`` must be a private copy."""
    require_normalised(classifier, data, device)
    backbone, is_one_label = classifier.backbone, classifier.label is not None
    if not classifier.has_own_head:
        backbone.origins = backbone.origins.updated(is_settled=True)
    known = (backbone.source.class_names() or []) if is_one_label else classifier.names
    names, data = check_setup(backbone, known, data, device, progress)
    classifier.names = classifier.names if is_one_label else names
    return data


def take_setup(classifier: FrozenClassifier, result: ClassifierHolder) -> None:
    """Copy the set-up from a result of the same weights, and its class names if we have none."""
    backbone, ours = classifier.backbone, classifier.backbone.origins
    backbone.take_setup(result.backbone)
    own, theirs = (
        getattr(one.source.core, "transform_input", None) for one in (backbone, result.backbone)
    )
    if own != theirs:
        if ours.of.get("transform_input") != ASSUMED:
            raise UsageError(
                f"audit= was made with transform_input={theirs}, but this model has {own}. "
                "Build it the same way, or leave audit= out."
            )
        change_model(backbone, None, theirs)
    if are_unnamed(classifier.names):
        classifier.names = result.classes


def _remember_decoding(backbone: Backbone, data: Data) -> None:
    """Record how these files were decoded, so that later files are decoded the same way."""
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


class SettledSetup(NamedTuple):
    """The result of the check, as plain values that the first process can send to the others.

    Attributes:
        pipeline: The new preprocessing, or None if it is unchanged.
        weights: The name of another set of weights in the checkpoint, or None.
        names: The new names of the outputs, or None if they are unchanged.
    """

    origins: Origins
    decoding: Decoding
    pipeline: Preprocessing | None = None
    weights: str | None = None
    names: list[str] | None = None


class SetupCheck(SetupComparison):
    """Adopts the best set-up or raises a `SetupError`. It leaves the backbone unchanged."""

    def settle(self, keeps_head: bool) -> SettledSetup:
        if reason := self._why_unchecked(keeps_head):
            return self._unchecked(reason, keeps_head)
        if not keeps_head:
            return self._for_new_head()
        result = self.best(self.first, GIVEN)
        self._refuse_if_swapped(result)
        if not result.is_good and (other := self._try_alternatives(result)) is not result:
            self._refuse_if_swapped(result := other)
        if not result.beats_guessing:
            # A weak model needs more images to beat guessing significantly.
            self.rows = self.labels.balanced_rows[: max(len(self.rows), SAMPLES[-1])]
            rescored = self.scored(result.found)
            result = result._replace(order=rescored.order, score=rescored.score)
        self._refuse_if_wrong(result)
        return self._settled(result)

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

    def _unchecked(self, reason: str, takes_names: bool = False) -> SettledSetup:
        if self.is_transform_input_open:
            raise SetupError(_ASK_FOR_TRANSFORM_INPUT.format(f"it cannot be found, since {reason}"))
        origins, names = self.origins.updated(check=f"Unchecked: {reason}."), None
        if takes_names and self.data.classes and self.labels.is_open:
            order = self.labels.orders[0]
            if self.declared.check and self.rows:
                logits = self.logits(self.first)
                order = self.labels.best_order(logits, self.rows, self.labels.orders)
            names = self.labels.names_in(order)
        return SettledSetup(origins, self.backbone.decoding, names=names)

    def _for_new_head(self) -> SettledSetup:
        def knows_classes(start: Candidate) -> bool:
            best = self.search(start, GIVEN, None).lowest_loss(start)
            hopeful = self.scored(BestSetup(best))
            return hopeful.beats_guessing and hopeful.score.accuracy >= LEAST_ACCURACY

        if not any(map(knows_classes, self.transform_input_variants(self.first))):
            return self._unchecked("the model's own head has not learned these classes")
        return self._settled(self.best(self.first, GIVEN))._replace(names=None)

    def _try_alternatives(self, result: ScoredSetup) -> ScoredSetup:
        """Try the checkpoint's other weights, and common values instead of the given ones."""
        file, first = self.declared.checkpoint, self.first
        for name in file.others if file else ():
            start = replace(first, weights=name)
            if other := self.far_better(start, GIVEN, result):
                if self.origins["weights"] == DECLARED:
                    self._refuse_declared(result, other, f"the weights {name}")
                result = self.best(start, GIVEN)
        if self.data.inputs.tensor_shape is not None:
            return result
        start = replace(result.found.best, pipeline=self._plain(result), decoding=first.decoding)
        origins = {self.origins[name] for name in PREPROCESSING}
        if STORED in origins and self.far_better(start, [DECLARED], result):
            result = self.best(start, [DECLARED])
        if DECLARED in origins and (other := self.far_better(start, [], result)):
            self._refuse_declared(result, other, self._text(other.found.best))
        return result

    def _plain(self, result: ScoredSetup) -> Preprocessing:
        """The initial preprocessing as plain values, in the channel order that was found."""
        own = self.first.pipeline
        if not isinstance(own, Preprocessing):
            channels, height, width = self.data.inputs.shape(own)
            own = own.nearest or Preprocessing((channels, height, width), crop_mode="squash")
        return own.updated({"channel_order": result.found.best.channel_order or "rgb"})

    def _refuse_declared(self, result: ScoredSetup, other: ScoredSetup, change: str) -> NoReturn:
        raise SetupError(
            f"As declared, the model's accuracy is {result.score.accuracy:.0%} on {len(self.rows)} "
            f"labelled images. It is {other.score.accuracy:.0%} with {change}. Check what you "
            f"declared. {_SKIP_HINT}"
        )

    def _refuse_if_swapped(self, result: ScoredSetup) -> None:
        """Raise if the channel order is uncertain, or if the declared one seems to be wrong."""
        own, rival = result.found[:2]
        if rival is not None and rival.channel_order != own.channel_order:
            self._ask_for_channel_order(result, self.scored(BestSetup(rival)))
        is_usual = result.order in self.labels.orders
        is_declared = (
            self.origins["channel_order"] == DECLARED and not self.data.inputs.tensor_shape
        )
        if not (is_declared and own.channel_order) or (result.is_good and is_usual):
            return
        if (found := self.compare_channel_orders(result, swapped := own.swapped(), 0)) == BestSetup(
            own
        ):
            return
        other = self.scored(BestSetup(swapped))
        if found.best != own and is_better(other.score, result.score, FAR_BETTER):
            change = f"red and blue swapped, as by --channel-order {swapped.channel_order}"
            self._refuse_declared(result, other, change)
        # A transform is given RGB, though its author may have read the files with OpenCV.
        if self.declared.transform and not is_usual and other.order in self.labels.orders:
            self._ask_for_channel_order(result, other)

    def _ask_for_channel_order(self, *results: ScoredSetup) -> NoReturn:
        lines = ""
        for found, order, score, _ in results:
            lines += f"  In {found.best.channel_order} order, its accuracy is {score.accuracy:.0%}"
            if results[0].order != results[1].order:
                lines += f", with its outputs named {quote_all(self.labels.names_in(order), 6)}"
            lines += ".\n"
        raise SetupError(
            "The model may have been trained on BGR images, as OpenCV reads them. The labels "
            "alone cannot show that, since swapping red and blue can also rename classes or hide "
            f"a shortcut.\n{lines}"
            "Say which with --channel-order rgb or bgr, or with xb.declare(model, preprocessing="
            '{"channel_order": ...}). With a transform of your own, swap the channels in it, or '
            f"name the outputs with --classes FILE. {_SKIP_HINT}"
        )

    def _refuse_if_wrong(self, result: ScoredSetup) -> None:
        found, order, score, _ = result
        accuracy = f"accuracy is {score.accuracy:.0%} on {len(self.rows)} labelled images"
        if not result.beats_guessing:
            raise SetupError(
                "The model does no better than guessing with any preprocessing that was tried. Its "
                f"best {accuracy}, and chance is {score.chance:.0%}. Check the weights, and that "
                f"it was trained on such images. {_DECLARE_HINT} {_SKIP_HINT}"
            )
        is_likely = order in self.labels.orders
        if not (is_likely or (self.labels.is_open and self.is_sure_of_order(result))):
            own = "any usual one" if self.labels.is_open else "their names say"
            raise SetupError(
                f"The model's outputs seem to be in another order than {own}. In the order "
                f"{quote_all(self.labels.names_in(order))}, its {accuracy}. Name the outputs in "
                f"order, with --classes FILE or xb.declare. {_SKIP_HINT}"
            )
        if found.rival is not None and found.is_tie:
            raise SetupError(
                "The images do not show how the model was trained. Neither of these can be "
                f"ruled out, yet they differ in {found.disagreement:.0%} of their predictions:\n"
                f"  {self._text(found.best)}\n  {self._text(found.rival)}\n"
                f"{_DECLARE_HINT} {_SKIP_HINT}"
            )

    def _text(self, candidate: Candidate) -> str:
        mode, depth = candidate.decoding.mode or "viewer", candidate.decoding.bit_depth
        decoding = f" --decoding {mode}" + f" --bit-depth {depth}" * bool(depth)
        return candidate.flags + decoding * (len(self.search_decodings) > 1)

    def _settled(self, result: ScoredSetup) -> SettledSetup:
        if result.doubts_transform_input:
            raise SetupError(_ASK_FOR_TRANSFORM_INPUT.format("the images fit both ways"))
        best = self.rare_decoding(result)
        first, (_, rival, disagreement, _), labels = self.first, result.found, self.labels
        origins = {}
        # Tensors were preprocessed elsewhere, so they cannot confirm any preprocessing.
        for name in PREPROCESSING if self.data.inputs.tensor_shape is None else ():
            own, other = (getattr(one.pipeline, name, None) for one in (first, best))
            is_confirmed = rival is None or getattr(rival.pipeline, name, None) == other
            if own != other or (self.origins[name] == ASSUMED and is_confirmed):
                origins[name] = FOUND
        if self.is_transform_input_open:
            origins["transform_input"] = FOUND
        if best.weights:
            origins["weights"] = FOUND
        if best.decoding.mode != first.decoding.mode:
            origins["decoding"] = FOUND
        accuracy = result.score.accuracy
        check = f"Checked on {len(self.rows)} labelled images: {accuracy:.0%} correct."
        if rival is not None:
            check += (
                f" It is not certain: {self._text(rival)} fits too, and changes "
                f"{disagreement:.0%} of the predictions."
            )
        names = None
        if labels.is_open:
            origins["classes"] = FOUND
            names = labels.names_in(result.order)
        if result.order not in labels.orders and len(labels.classes) == 2:
            check += " If the classes are the other way round, that is its error rate instead."
        weights = best.weights or self.origins.weights
        changed = best.pipeline if best.pipeline != first.pipeline else None
        assert changed is None or isinstance(changed, Preprocessing)
        updated = self.origins.updated(
            origins, weights=weights, check=check, transform_input=best.transform_input
        )
        decoding = best.decoding if best.decoding != first.decoding else self.backbone.decoding
        return SettledSetup(updated, decoding, changed, best.weights, names)
