"""An image's debate, with its maps, its crops and its warnings; and the same as one map."""

import copy
import functools
from collections.abc import Callable
from operator import call
from typing import Any

import torch
from torch import Tensor

from xbottleneck.base.errors import MapWarning, NotApplicable, warn
from xbottleneck.base.text import quote
from xbottleneck.data.task import find_class
from xbottleneck.debate import display, tracing
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.results import Argument, Debate, Debates
from xbottleneck.debate.rules import ROLES
from xbottleneck.evaluation.explanations import (
    Explanations,
    Input,
    each_batch,
    later,
    listed,
    require_unchanged,
)
from xbottleneck.saliency.request import Request

_OF_EACH = ("contested", "rival", "margin", "remainder", "head_start", "unexplained")


def explain_image(
    debater: DebateNetwork,
    image: Any,
    players: Pairing | None,
    seed: int,
    trace: bool,
    rival: str | int | None = None,
) -> Debate:
    with torch.inference_mode(False):
        one, x = Input.open(image, debater.backbone)
        game = debater.predict(x, players=players, seed=seed, rival=rival)
    maps, names = _maps(debater, x, game, 0, trace), _names(debater, players)
    return _debate(debater, game, 0, names, one, lambda: one.picture(x), lambda: maps, call)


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

    def deferred(game: Debates, row: int, one: Input) -> Debate:
        @functools.cache
        def maps() -> Tensor:
            x = one.reopen()
            with torch.no_grad():
                require_unchanged(debater.classifier.logits(x)[0], game.logits[row])
            return _maps(debater, x, game, row, trace)

        return _debate(debater, game, row, player_names, one, one.picture, maps, later)

    def explain(_: Tensor, inputs: list[Input], x: Tensor) -> list[Callable[[], Debate]]:
        played = debater.predict(x, players=players, seed=seed, rival=rival)
        game = Debates(**{name: part.cpu() for name, part in vars(played).items()})
        return [functools.partial(deferred, game, *pair) for pair in enumerate(inputs)]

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


def _debate(
    debater: DebateNetwork,
    game: Debates,
    row: int,
    players: tuple[str, str],
    one: Input,
    picture: Callable[[], Any],
    maps: Callable[[], Tensor],
    when: Callable[..., Any],
) -> Debate:
    """``when`` is `call` to make the pictures and maps now, or `later`."""
    classes = list(debater.classes)
    names = dict(enumerate(debater.surrogate.names))
    titles = [names.get(code, (None, False)) for code in game.codes[row].tolist()]
    arguments = [
        Argument(
            player=ROLES[turn % 2],
            round=turn // 2 + 1,
            feature=feature,
            code=int(game.codes[row, turn]),
            claim=int(game.argument_claims[row, turn]),
            claim_name=classes[game.argument_claims[row, turn]],
            strength=int(game.strengths[row, turn]),
            weight=float(game.weights[row, turn]),
            map=when(lambda turn=turn: maps()[turn]),
            examples=when(functools.partial(debater.examples, feature)),
            name=titles[turn][0],
            name_is_guess=titles[turn][1],
        )
        for turn, feature in enumerate(game.features[row].tolist())
    ]
    prediction, decision = int(game.prediction[row]), int(game.surrogate_prediction[row])
    notes = display.doubts(debater.validation)
    if decision != prediction:
        notes.insert(
            0,
            f"Do not trust this debate: even with all the evidence, the judge takes this image for "
            f"{quote(classes[decision])}, so it does not follow the model here.",
        )
    elif int(game.verdict[row]) != prediction:
        notes.insert(0, "These arguments alone do not give the model's decision.")
    return Debate(
        prediction=prediction,
        verdict=int(game.verdict[row]),
        surrogate_prediction=decision,
        claims=(int(game.claims[row, 0]), int(game.claims[row, 1])),
        utilities=(int(game.utilities[row, 0]), int(game.utilities[row, 1])),
        arguments=arguments,
        players=players,
        classes=classes,
        logits=game.logits[row].cpu(),
        validation=dict(debater.validation),
        trusted=decision == prediction and display.is_reliable(debater.validation),
        image=when(picture),
        crop_box=one.crop_box,
        setup=debater.setup_for(isinstance(one.source, Tensor)),
        notes=notes,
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
