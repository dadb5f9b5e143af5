"""`Debater.explain`: each image's `Debate`, with its maps, its crops and its warnings."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from operator import call
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import MapWarning, NotApplicable, warn
from xbottleneck.base.text import printable, quote
from xbottleneck.data.filters import unit_range
from xbottleneck.data.inputs import as_item
from xbottleneck.data.pictures import decode_picture
from xbottleneck.debate import hiding
from xbottleneck.debate.judge import PRECEDENTS, Judge
from xbottleneck.debate.metrics import LEAST_AGREEMENT, validation_warnings
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.precedents import Precedent
from xbottleneck.debate.results import Debate, Debates
from xbottleneck.debate.rules import ROLES
from xbottleneck.debate.subject import side_of
from xbottleneck.debate.transcript import LEAST_WEIGHT, Argument, faithfulness_notes, is_supported
from xbottleneck.evaluation.explanations import (
    Explanations,
    Input,
    SummaryRow,
    each_batch,
    later,
    listed,
    require_unchanged,
)
from xbottleneck.models.preprocessing import Box
from xbottleneck.models.task import find_class
from xbottleneck.patterns.examples import CROP, box_around, shown
from xbottleneck.patterns.search import centre_near
from xbottleneck.saliency.request import Request, enlarged_grid

# The fields that a `Debate` takes unchanged from its row of `Debates`.
_OUTCOME = ("prediction", "verdict", "surrogate_prediction", "contested", "rival")
# A region with less of the image than this is called small, and never the background.
_SMALL = 0.1
_SUMS = ("margin", "remainder", "head_start", "unexplained")


class _TestedBatch(NamedTuple):
    """A batch of debates on the CPU, the B×2n `Judge.effects`, and each image's label if known."""

    games: Debates
    effects: Tensor
    labels: list[int | None]


class DebateExplainer:
    """Explains images with one debate. The other arguments are those of `Debater.explain`."""

    def __init__(
        self,
        debater: DebateNetwork,
        rival: str | int | None = None,
        players: Pairing | None = None,
        seed: int = 0,
        trace: bool = True,
    ) -> None:
        # A later fit replaces the debate's parts, and must not change what these results show.
        self.debater = copy.copy(debater)
        self.players, self.seed, self.trace = players, seed, trace
        # A wrong name is refused before any image is read.
        self.rival = None if rival is None else find_class(rival, debater.classes)
        pro, con = debater.seated(players)
        self.player_names = pro.name, con.name

    def one(self, image: Any, label: int | None = None) -> Debate:
        """One image's debate. Its pictures and maps are made at once."""
        debater = self.debater
        with torch.inference_mode(False):
            one, x = Input.open(image, debater.backbone)
            batch = self._play(x, [one.class_among(debater.classes) if label is None else label])
        maps = self._maps(x, batch.games, 0)
        if not isinstance(image, Tensor):  # each close-up would read the file again
            one = replace(one, source=as_item(image, debater.backbone))
        return self._debate(batch, 0, one, one.picture(x), lambda: maps, call)

    def many(self, images: Any, batch_size: int, progress: bool) -> Explanations[Debate]:
        """The debates of a folder or a list. Pictures and maps are made when they are read."""
        debater = self.debater

        def deferred(batch: _TestedBatch, row: int, one: Input) -> Debate:
            @functools.cache
            def maps() -> Tensor:
                x = one.reopen()
                with torch.no_grad():
                    require_unchanged(debater.classifier.logits(x)[0], batch.games.logits[row])
                return self._maps(x, batch.games, row)

            return self._debate(batch, row, one, later(one.picture), maps, later)

        def explain(_: Tensor, inputs: list[Input], x: Tensor) -> list[Callable[[], Debate]]:
            batch = self._play(x, [one.class_among(debater.classes) for one in inputs])
            return [functools.partial(deferred, batch, *pair) for pair in enumerate(inputs)]

        names, sources = listed(images, progress)
        with torch.inference_mode(False):
            makers = each_batch(explain, sources, debater.backbone, batch_size, progress)
        notes = validation_warnings(debater.validation) + debater.surrogate.caveats()
        notes += faithfulness_notes(debater.validation)
        return Explanations(names, makers, _summary_row, notes)

    def _play(self, x: Tensor, labels: list[int | None]) -> _TestedBatch:
        debater = self.debater
        if self.rival is None and debater.surrogate.has_patterns:
            rivals = torch.tensor([-1 if label is None else label for label in labels])
            games = debater.debate(x, rivals, self.players, self.seed)
        else:
            games = debater.predict(x, players=self.players, seed=self.seed, rival=self.rival)
        on_cpu = Debates(**{name: part.cpu() for name, part in vars(games).items()})
        effects = debater.surrogate.effects(debater.classifier, x, games)
        return _TestedBatch(on_cpu, effects.cpu(), labels)

    def _maps(self, x: Tensor, games: Debates, row: int) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            judge, classifier = self.debater.surrogate, self.debater.classifier
            return judge.maps(classifier, x, games, row, self.trace).cpu()

    def _debate(
        self,
        batch: _TestedBatch,
        row: int,
        one: Input,
        image: Any,
        maps: Callable[[], Tensor],
        when: Callable[..., Any],
    ) -> Debate:
        """``when`` is `call` to make the crops and maps now, or `later` to make them on demand."""
        debater, games = self.debater, batch.games
        judge, validation, arguments = debater.surrogate, debater.validation, list[Argument]()
        chance, size = validation.get("chance_effect", 0), (debater.backbone.input_shape or ())[1:]
        confirmed = hiding.are_confirmed(games.weights[row], batch.effects[row], chance)
        for turn, feature in enumerate(games.features[row].tolist()):
            peak, claim = int(games.peaks[row, turn]), int(games.argument_claims[row, turn])
            code = int(games.codes[row, turn]) if peak >= 0 else -1
            weight, grid = float(games.weights[row, turn]), games.grids[row, turn]
            box = _box(grid, peak, size)
            on_subject = {1: True, -1: False, 0: None}[int(side_of(games.on_subject[row, turn]))]
            shortcut = "pattern" if code in judge.shortcuts.patterns else None
            if on_subject is False and claim in judge.shortcuts.backgrounds:
                shortcut = shortcut or "background"
            name, is_guess = None, False
            if code < 0 and weight < LEAST_WEIGHT:
                title = f"pass {turn + 1}"
            elif not judge.has_patterns:
                title = f"feature #{feature}"
            elif code < 0:
                index = sum(a.code < 0 and a.weight >= LEAST_WEIGHT for a in arguments)
                title = f"{_described(grid, on_subject)} ({chr(ord('A') + index % 26)})"
            else:
                name, is_guess = judge.names[code]
                words = printable(name) + "?" * is_guess if name else _described(grid, on_subject)
                title = f"{words} (#{code})"
            argument = Argument(
                player=ROLES[turn % 2],
                round=turn // 2 + 1,
                feature=feature,
                code=code,
                claim=claim,
                claim_name=debater.classes[claim],
                strength=int(games.strengths[row, turn]),
                weight=weight,
                effect=float(batch.effects[row, turn]),
                confirmed=bool(confirmed[turn]),
                title=title,
                name=name,
                name_is_guess=is_guess,
                on_subject=on_subject,
                shortcut=shortcut,
                map=when(lambda turn=turn: maps()[turn]),
                crop=when(lambda box=box: shown(one.close_up(box))),
                box=box,
                examples=when(functools.partial(debater.examples, feature)) if code >= 0 else [],
            )
            arguments.append(argument)
        doubts = _doubts(games, row, arguments, debater.classes, judge)
        calibration = debater.calibration
        grounds = bool(judge.precedents), debater.knows_training_images
        return Debate(
            claims=tuple(games.claims[row].tolist()),
            utilities=tuple(games.utilities[row].tolist()),
            arguments=arguments,
            players=self.player_names,
            classes=list(debater.classes),
            logits=games.logits[row],
            validation=dict(validation),
            trusted=not doubts and validation.get("surrogate_agreement", 0) >= LEAST_AGREEMENT,
            image=image,
            crop_box=one.crop_box,
            true_class=batch.labels[row],
            setup=debater.setup_for(isinstance(one.source, Tensor)),
            notes=doubts + validation_warnings(validation) + judge.caveats(),
            precedents=when(functools.partial(_precedents, debater, games, row)),
            doubt=None if calibration is None else float(games.doubt[row]),
            doubt_basis="" if calibration is None else calibration.basis(*grounds),
            **{name: getattr(games, name)[row].item() for name in _OUTCOME + _SUMS},
        )


def _box(grid: Tensor, peak: int, size: tuple[int, ...]) -> Box:
    """A square around a map's peak, as large as a pattern's examples, in fractions of the input."""
    weights = unit_range(grid)
    peak = int(weights.argmax()) if peak < 0 else peak
    centre = centre_near(weights, peak) if weights.flatten()[peak] else (0.5, 0.5)
    sides = (CROP * min(size) / torch.tensor(size[::-1])).numpy()
    return tuple(box_around(np.array(centre, sides.dtype), sides).tolist())


def _described(grid: Tensor, on_subject: bool | None) -> str:
    """Words for a region with no name, such as "the background at the top left"."""
    if not grid.any():
        return "an absent pattern"
    shares, place = grid / grid.sum(), []
    for own, words in (
        (shares.sum(1), ("top", "", "bottom")),
        (shares.sum(0), ("left", "", "right")),
    ):
        centre = float(own @ (torch.arange(len(own)) + 0.5)) / len(own)
        place.append(words[min(int(3 * centre), 2)])
    where = " ".join(filter(None, place))
    is_small = (grid > grid.max() / 2).float().mean() < _SMALL
    if on_subject is False and not is_small:
        return f"the background at the {where}" if where else "the background"
    what = "the part of the subject" if on_subject else f"the {'small ' * bool(is_small)}region"
    if where:
        return f"{what} at the {where}"
    height, width = grid.shape
    inside = shares[height // 4 : height - height // 4, width // 4 : width - width // 4].sum()
    return f"{what} near the middle" if inside > 0.5 else f"{what} around the middle"


def _precedents(debater: DebateNetwork, games: Debates, row: int) -> list[Precedent]:
    kept, files = debater.surrogate.precedents, debater.surrogate.gallery.get(PRECEDENTS, [])
    return [
        Precedent(
            player=ROLES[side],
            class_name=debater.classes[int(kept.labels[at])],
            row=int(kept.rows[at]),
            similarity=float(games.similarities[row, side, rank]),
            image=decode_picture(files[at]) if at < len(files) else None,
        )
        for side, positions in enumerate(games.precedents[row].tolist())
        for rank, at in enumerate(positions)
        if kept is not None and at >= 0
    ]


def _doubts(
    games: Debates, row: int, arguments: list[Argument], classes: list[str], judge: Judge
) -> list[str]:
    """The first reason not to trust one debate, if there is any."""
    if (judged := int(games.surrogate_prediction[row])) != games.prediction[row]:
        cause = (
            f"even with all the evidence, the judge predicts {quote(classes[judged])}, so it "
            "disagrees with the model on this image."
        )
    elif games.verdict[row] != games.prediction[row]:
        cause = "the starting score and these arguments do not give the model's prediction."
    elif judge.is_measured:
        if any(one.confirmed and one.claim == games.prediction[row] for one in arguments):
            return []
        cause = "no region is shown to support the prediction, so it explains little."
    elif not is_supported(arguments, float(games.head_start[row])):
        cause = (
            "hiding these regions does not change the prediction as their weights say it should."
        )
    else:
        return []
    return [f"Do not trust this debate: {cause}"]


def _summary_row(debate: Debate) -> SummaryRow:
    brief = {
        "class": debate.class_name,
        "probability": debate.probability,
        "verdict": debate.verdict_name,
        "rival": debate.rival_name,
        "trusted": debate.trusted,
    } | ({} if debate.doubt is None else {"doubt": debate.doubt})
    words = {"reason": debate.reason, "notes": " ".join(debate.notes)}
    return SummaryRow(brief, {"margin": debate.margin, "contested": debate.contested} | words)


def evidence_map(request: Request) -> Tensor:
    """A debate's arguments, each with its weight spread over its region.

    Arguments for the target are positive, and those against it are negative.
    """
    debater = request.model
    if not isinstance(debater, DebateNetwork):
        raise NotApplicable("the model is not a debate. Fit one on it with xb.wrap_with_debate")
    if request.rival is not None or request.concept is not None:
        raise NotApplicable("it maps the arguments about one class, and takes no rival or concept")
    grids = []
    for x, target, seed in zip(request.x.split(1), request.target, request.seeds, strict=True):
        game = debater.debate(
            x, target[None] if debater.surrogate.has_patterns else None, None, seed
        )
        weights = game.weights[0].abs() * torch.where(game.argument_claims[0] == target, 1, -1)
        if not (weights > 0).any():
            warn("A debate's map is blank: nobody argued for the target class.", MapWarning)
        shares = functional.normalize(unit_range(game.grids[0]).flatten(1), 1)
        grids.append((weights @ shares).view(game.grids.shape[2:]))
    return enlarged_grid(torch.stack(grids), request.x)
