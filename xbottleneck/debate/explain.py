"""An image's debate, with its maps, its crops and its warnings; and the same as one map."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.errors import MapWarning, NotApplicable, warn
from xbottleneck.base.text import quote
from xbottleneck.data.inputs import as_item
from xbottleneck.debate import display, hiding, tracing
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.results import Argument, Debate, Debates
from xbottleneck.debate.rules import ROLES
from xbottleneck.debate.subject import side_of
from xbottleneck.evaluation.explanations import (
    Explanations,
    Input,
    each_batch,
    later,
    listed,
    require_unchanged,
)
from xbottleneck.models.preprocessing import Box
from xbottleneck.models.task import find_class
from xbottleneck.patterns.examples import CROP, shown
from xbottleneck.patterns.search import centre_near
from xbottleneck.saliency.request import Request

_OF_EACH = ("contested", "rival", "margin", "remainder", "head_start", "unexplained")


class Tested(NamedTuple):
    """A batch of debates on the CPU, with B×2n `effects`, and each image's label if it is known."""

    games: Debates
    effects: Tensor
    labels: list[int | None]


def _tested(
    debater: DebateNetwork,
    x: Tensor,
    labels: list[int | None],
    players: Pairing | None,
    seed: int,
    rival: str | int | None,
) -> Tested:
    if rival is None and debater.surrogate.has_patterns:
        rivals = torch.tensor([-1 if label is None else label for label in labels])
        games = debater.debate(x, rivals, players, seed)
    else:
        games = debater.predict(x, players=players, seed=seed, rival=rival)
    effects = hiding.effects(debater.classifier, x, games).cpu()
    return Tested(Debates(**{n: part.cpu() for n, part in vars(games).items()}), effects, labels)


def explain_image(
    debater: DebateNetwork,
    image: Any,
    players: Pairing | None,
    seed: int,
    trace: bool,
    rival: str | int | None = None,
    label: int | None = None,
) -> Debate:
    with torch.inference_mode(False):
        one, x = Input.open(image, debater.backbone)
        label = one.class_among(debater.classes) if label is None else label
        tested = _tested(debater, x, [label], players, seed, rival)
    maps, names = _maps(debater, x, tested.games, 0, trace), _names(debater, players)
    if not isinstance(image, Tensor):  # each close-up would read the file again
        one = replace(one, source=as_item(image, debater.backbone))
    return _debate(debater, tested, 0, names, one, lambda: one.picture(x), lambda: maps, call)


def explain_images(
    debater: DebateNetwork,
    images: Any,
    players: Pairing | None,
    seed: int,
    trace: bool,
    batch_size: int,
    progress: bool,
    rival: str | int | None,
) -> Explanations[Debate]:
    if rival is not None:
        find_class(rival, debater.classes)  # a wrong name must not wait for the images
    # A later fit replaces the debate's parts, and must not change what these results show.
    debater, player_names = copy.copy(debater), _names(debater, players)

    def deferred(tested: Tested, row: int, one: Input) -> Debate:
        @functools.cache
        def maps() -> Tensor:
            x = one.reopen()
            with torch.no_grad():
                require_unchanged(debater.classifier.logits(x)[0], tested.games.logits[row])
            return _maps(debater, x, tested.games, row, trace)

        return _debate(debater, tested, row, player_names, one, one.picture, maps, later)

    def explain(_: Tensor, inputs: list[Input], x: Tensor) -> list[Callable[[], Debate]]:
        labels = [one.class_among(debater.classes) for one in inputs]
        tested = _tested(debater, x, labels, players, seed, rival)
        return [functools.partial(deferred, tested, *pair) for pair in enumerate(inputs)]

    names, sources = listed(images, progress)
    with torch.inference_mode(False):
        makers = each_batch(explain, sources, debater.backbone, batch_size, progress)
    notes = display.doubts(debater.validation) + display.held_out(debater.validation)
    return Explanations(names, makers, display.table_row, notes)


def _names(debater: DebateNetwork, players: Pairing | None) -> tuple[str, str]:
    pro, con = debater.seated(players)
    return pro.name, con.name


def _maps(debater: DebateNetwork, x: Tensor, game: Debates, row: int, trace: bool) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        if trace:
            return debater.surrogate.trace(debater.classifier, x, game, row).cpu()
        return tracing.enlarged(game.grids[row], (x.shape[2], x.shape[3])).cpu()


def _box(grid: Tensor, peak: int, shape: tuple[int, ...]) -> Box:
    """A square around a map's peak, of the size of a pattern's examples, in shares of the input."""
    weights = tracing.unit_range(grid)
    peak = int(weights.argmax()) if peak < 0 else peak
    centre = centre_near(weights, peak) if weights.flatten()[peak] else (0.5, 0.5)
    sides = CROP * min(shape) / torch.tensor(shape[::-1])
    corner = (torch.tensor(centre) - sides / 2).clamp(torch.zeros(2), 1 - sides)
    return tuple(torch.cat([corner, corner + sides]).tolist())


def _arguments(
    debater: DebateNetwork,
    tested: Tested,
    row: int,
    one: Input,
    maps: Callable[[], Tensor],
    when: Callable[..., Any],
) -> list[Argument]:
    judge, game, found = debater.surrogate, tested.games, list[Argument]()
    chance, shape = debater.validation.get("chance_effect", 0), debater.backbone.input_shape or ()
    confirmed = hiding.are_confirmed(game.weights[row], tested.effects[row], chance)
    for turn, feature in enumerate(game.features[row].tolist()):
        peak, claim = int(game.peaks[row, turn]), int(game.argument_claims[row, turn])
        code = int(game.codes[row, turn]) if peak >= 0 else -1
        is_pattern = judge.has_patterns and code >= 0
        box = _box(game.grids[row, turn], peak, shape[1:])
        name, is_guess = judge.names[code] if is_pattern else (None, False)
        on_subject = {1: True, -1: False, 0: None}[int(side_of(game.on_subject[row, turn]))]
        shortcut = "pattern" if code in judge.shortcuts.patterns else None
        if on_subject is False and claim in judge.shortcuts.backgrounds:
            shortcut = shortcut or "background"
        if is_pattern:
            title = display.pattern_title(code, name, is_guess)
        elif judge.has_patterns:
            earlier = sum(
                other.code < 0 and other.weight >= display.LEAST_WEIGHT for other in found
            )
            title = display.region_title(earlier, box, on_subject)
        else:
            title = f"feature #{feature}"
        weight = float(game.weights[row, turn])
        argument = Argument(
            player=ROLES[turn % 2],
            round=turn // 2 + 1,
            feature=feature,
            code=code,
            claim=claim,
            claim_name=debater.classes[claim],
            strength=int(game.strengths[row, turn]),
            weight=weight,
            effect=float(tested.effects[row, turn]),
            confirmed=bool(confirmed[turn]),
            title=title if weight >= display.LEAST_WEIGHT or code >= 0 else f"pass {turn + 1}",
            name=name,
            name_is_guess=is_guess,
            on_subject=on_subject,
            shortcut=shortcut,
            map=when(lambda turn=turn: maps()[turn]),
            crop=when(lambda box=box: shown(one.close_up(box))),
            box=box,
            examples=when(functools.partial(debater.examples, feature)) if code >= 0 else [],
        )
        found.append(argument)
    return found


def _debate(
    debater: DebateNetwork,
    tested: Tested,
    row: int,
    players: tuple[str, str],
    one: Input,
    picture: Callable[[], Any],
    maps: Callable[[], Tensor],
    when: Callable[..., Any],
) -> Debate:
    """``when`` is `call` to make the pictures and maps now, or `later`."""
    game, arguments = tested.games, _arguments(debater, tested, row, one, maps, when)
    prediction, decision = int(game.prediction[row]), int(game.surrogate_prediction[row])
    verdict, doubt = int(game.verdict[row]), None
    if decision != prediction:
        doubt = (
            f"even with all the evidence, the judge takes this image for "
            f"{quote(debater.classes[decision])}, so it does not follow the model here."
        )
    elif verdict != prediction:
        doubt = "these arguments alone do not give the model's decision."
    elif not display.is_carried(arguments, float(game.head_start[row]), True):
        doubt = "the arguments that hold when they are hidden do not carry its verdict."
    notes = [f"Do not trust this debate: {doubt}"] if doubt else []
    return Debate(
        prediction=prediction,
        verdict=verdict,
        surrogate_prediction=decision,
        claims=(int(game.claims[row, 0]), int(game.claims[row, 1])),
        utilities=(int(game.utilities[row, 0]), int(game.utilities[row, 1])),
        arguments=arguments,
        players=players,
        classes=list(debater.classes),
        logits=game.logits[row],
        validation=dict(debater.validation),
        trusted=not doubt and display.is_reliable(debater.validation),
        image=when(picture),
        crop_box=one.crop_box,
        true_class=tested.labels[row],
        setup=debater.setup_for(isinstance(one.source, Tensor)),
        notes=notes + display.doubts(debater.validation),
        **{name: getattr(game, name)[row].item() for name in _OF_EACH},
    )


def evidence_map(request: Request) -> Tensor:
    """The arguments for the target, each by its weight. For the decision, the proponent's."""
    debater = request.model
    if not isinstance(debater, DebateNetwork):
        raise NotApplicable("the model is not a debate")
    if request.rival is not None:
        raise NotApplicable("it maps the arguments for one class, and takes no rival")
    maps = []
    for x, target, seed in zip(request.x.split(1), request.target, request.seeds, strict=True):
        with torch.no_grad():
            game = debater.predict(x, seed=seed)
            used = game.argument_claims[0] == target
            if not used.any():
                warn("A debate's map is blank: nobody argued for the target class.", MapWarning)
                maps.append(x.new_zeros(1, *x.shape[2:], dtype=torch.float32))
                continue
            grid = (tracing.unit_mass(game.grids[0]) * game.weights[0, :, None, None].abs())[
                used
            ].sum(0)
            maps.append(tracing.traced(debater.classifier, x, target[None], grid[None], fine=True))
    return torch.cat(maps)
