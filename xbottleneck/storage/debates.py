"""The part of ``config.json`` that describes a debate, in both directions."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from xbottleneck import registry
from xbottleneck.choices import Choice
from xbottleneck.debate.model import Debater, MapShape
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.subject import Subject


def describe_debate(debater: Debater) -> dict[str, Any]:
    is_built = debater.map_shape is not None
    return {
        "model": "debate",
        "classes": debater.classes,
        "rounds": debater.rounds,
        "recipe": dataclasses.asdict(debater.recipe),
        "threshold": debater.threshold,
        "players": [
            {
                "name": name,
                "package": registry.installed().get("players", name).package,
                "options": options,
            }
            for name, options in debater.choices
        ],
        "map_shape": debater.map_shape,
        "crops": len(debater.gallery.crops) if is_built else 0,
        "trained": debater.is_trained,
        "validation": debater.validation,
    }


def build_debate(folder: Path, config: dict[str, Any], classifier: nn.Module) -> Debater:
    """A debate of the saved shape, which is still to be given its weights."""
    for player in config["players"]:
        holder = f"The debate in {folder} has the player"
        registry.require_saved("players", player["name"], player["package"], holder)
    debater = Debater(
        Subject(classifier),
        [str(name) for name in config["classes"]],
        int(config["rounds"]),
        [Choice(player["name"], dict(player["options"])) for player in config["players"]],
        Recipe(**config["recipe"]),
    )
    if config["map_shape"] is not None:
        debater.build(MapShape(*config["map_shape"]), config["crops"])
    debater.threshold, debater.is_trained = float(config["threshold"]), bool(config["trained"])
    debater.validation = dict(config["validation"])
    return debater
