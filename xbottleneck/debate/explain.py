"""One image's debate, with its maps, its crops and its warnings."""

from typing import Any

import torch
from PIL import Image

from xbottleneck.base.names import quote
from xbottleneck.data.inputs import as_item, as_tensor
from xbottleneck.data.pictures import as_picture, crop_box, one_input
from xbottleneck.debate import tracing, trust
from xbottleneck.debate.explanation import Debate
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.results import Argument
from xbottleneck.debate.rules import ROLES


def explain_image(
    debater: DebateNetwork, image: Any, players: Pairing | None, seed: int, trace: bool
) -> Debate:
    backbone, classes, item = debater.backbone, list(debater.classes), as_item(image)
    with torch.inference_mode(False), torch.no_grad():
        x = one_input(as_tensor(item, backbone.preprocessing), backbone.input_shape)
        x = backbone.accept(x.to(backbone.device)).clone()
        game = debater.argue(*debater.classifier.logits_and_map(x), players, seed)
        maps = (
            tracing.traced(debater.classifier, x, game.argument_claims[0], game.grids[0])
            if trace
            else tracing.enlarged(game.grids[0], (x.shape[2], x.shape[3]))
        )
    arguments = [
        Argument(
            player=ROLES[turn % 2],
            round=turn // 2 + 1,
            feature=feature,
            code=int(game.codes[0, turn]),
            claim=int(game.argument_claims[0, turn]),
            claim_name=classes[game.argument_claims[0, turn]],
            strength=int(game.strengths[0, turn]),
            weight=float(game.weights[0, turn]),
            map=maps[turn].cpu(),
            examples=debater.gallery.examples(feature),
        )
        for turn, feature in enumerate(game.features[0].tolist())
    ]
    prediction, decision = int(game.prediction), int(game.surrogate_prediction)
    notes = trust.doubts(debater.validation)
    if decision != prediction:
        notes.insert(
            0,
            f"Do not trust this debate: the surrogate takes this image for "
            f"{quote(classes[decision])}, so it does not follow the classifier here.",
        )
    elif int(game.verdict) != prediction:
        notes.insert(0, "These arguments alone do not give the classifier's decision.")
    picture = as_picture(backbone, x[0], from_pixels=isinstance(item, Image.Image))
    assert picture is not None
    pro, con = debater.seated(players)
    return Debate(
        prediction=prediction,
        verdict=int(game.verdict),
        surrogate_prediction=decision,
        claims=(int(game.claims[0, 0]), int(game.claims[0, 1])),
        utilities=(int(game.utilities[0, 0]), int(game.utilities[0, 1])),
        arguments=arguments,
        players=(pro.name, con.name),
        classes=classes,
        logits=game.logits[0].cpu(),
        validation=dict(debater.validation),
        trusted=decision == prediction and trust.is_reliable(debater.validation),
        image=picture,
        crop_box=crop_box(backbone, item, x),
        notes=notes,
    )
