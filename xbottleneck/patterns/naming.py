"""Naming patterns with an image-text model. The phrases describe parts, not whole objects."""

import hashlib
from collections.abc import Sequence

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import UsageError, warn
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.image_text import Embedder, ImageTextLike, has_transformers
from xbottleneck.patterns.pattern import Pattern

_COLOURS = "black white grey brown red orange yellow green blue purple pink"
_ARTEFACTS = """
a watermark, a copyright notice, printed text, handwriting, a caption, a logo, a date stamp,
numbers, a barcode, a paper label, a price tag, a sticker, a round coloured dot, a coloured square,
a ruler, a measuring tape, a scale bar, a colour chart, a coin, an arrow, a pen mark, a drawn line,
a picture frame, a black border, a white border, a dark vignette, a grid of lines, a checkerboard,
a colour cast, lens flare, a bright reflection, image noise, blocky pixels, scratches, dust specks,
an air bubble, a bandage, a tube, a cable, a metal clip, a gloved hand, fingers, a screenshot
"""
_BACKGROUNDS = """
a blue sky, a grey sky, clouds, a sunset, water, waves, ripples, a beach, sand, rocks, pebbles,
soil, mud, snow, ice, grass, dry grass, reeds, green leaves, dead leaves, branches, twigs,
tree bark, a tree trunk, a wooden post, moss, a forest, a field, mountains, a desert, coral,
a blurry background, a shadow, a road, pavement, a building, a brick wall, a concrete wall,
a fence, wire mesh, cage bars, a wire, a rope, a bird feeder, a window, a curtain, a wooden floor,
tiles, a carpet, a blanket, a sofa, a table top, shelves, a crowd of people
"""
_PARTS = """
an eye, a red eye, a yellow eye, a white eye ring, an eye stripe, a beak, a long beak,
a hooked beak, a short thick beak, a thin pointed beak, an open beak, an orange beak, a yellow beak,
a red beak, a black beak, a crest of feathers, a long neck, a wing, an outstretched wing, wing bars,
a red wing patch, a tail, a long tail, thin legs, webbed feet, claws, paws, hooves, a snout, a nose,
whiskers, pointed ears, floppy ears, a mouth, teeth, a tongue, horns, antlers, a mane, a fin,
a shell, antennae, insect legs, a human face, hair, a beard, glasses, a hat, a hand, a shirt,
a collar, shoes, a wheel, a headlight, a windscreen, a grille, a door, a roof, a mast, a propeller,
a handle, buttons, a screen, a keyboard, a screw, a bottle, a cup, a plate, a bowl, petals,
the centre of a flower, a stem, leaf veins, berries, fruit, seeds, a mushroom cap, bread, meat,
a cell nucleus, red blood cells, granules in a cell, stained tissue, a mole on skin, skin,
blood vessels, bones in an X-ray
"""
_TEXTURES = """
stripes, spots, speckled feathers, streaked feathers, glossy feathers, scales, wrinkles, cracks,
rust, shiny metal, glass, wood grain, woven fabric, leather, curly fur, striped fur, spotted fur,
a triangle, a circle, a square, a star, a cross
"""

# The score that the best phrase must reach on average, and on all crops but one. Both are in
# standard deviations of a crop's scores over the phrases.
_STANDS_OUT, _AGREES = 2.35, 1.2
# A phrase that suits every crop says little of any one, so most of its mean score is subtracted.
# Subtracting all of it would let phrases from another field win, such as "a blue head" for a cell.
_USUAL = 0.7
# With fewer patterns than this, their mean is no fair measure of a phrase's usual score.
_ENOUGH = 12
# In the same units: by how much a name must suit its pattern better than any other of its class.
_TELLS_APART = 0.5
# The share of a crop's side that is read. The rest shows a person the surroundings.
_MIDDLE = 0.6
# A name must also be among so many best phrases for whole crops.
_IN_CONTEXT = 5


def _listed(text: str) -> list[str]:
    return [" ".join(phrase.split()) for phrase in text.split(",")]


def _coloured(colours: str, *forms: str) -> list[str]:
    phrases = [form.format(colour) for form in forms for colour in colours.split()]
    return [phrase.replace("a orange", "an orange") for phrase in phrases]


VOCABULARY = [
    *_listed(",".join([_PARTS, _TEXTURES, _BACKGROUNDS, _ARTEFACTS])),
    *_coloured(_COLOURS, "{} feathers", "a {} surface", "a {} background"),
    *_coloured("black white grey brown red yellow blue", "a {} head"),
    *_coloured("black white brown yellow", "a {} throat", "a {} belly"),
    *_coloured("black white grey brown orange", "{} fur"),
]


def guess_names(
    named: Sequence[Pattern], every: Sequence[Pattern], phrases: Sequence[str], embedder: Embedder
) -> None:
    """Set the ``guess`` of some of an audit's patterns, or leave it None.

    A name must tell a pattern from the others of its class, so a crop of each of those is read too.
    """
    classes = {pattern.class_name for pattern in named}
    others = [one for one in every if one.class_name in classes and one not in named]
    each = [one.examples for one in named] + [one.examples[:1] for one in others]
    crops = [[example.image for example in own] for own in each]
    groups = [one.class_name for one in (*named, *others)]
    guesses = guessed_names(crops, groups, len(named), phrases, embedder)
    for pattern, guess in zip(named, guesses, strict=True):
        pattern.guess = guess


def guessed_names(
    crops: list[list[Image.Image]],
    groups: list[str],
    count: int,
    phrases: Sequence[str],
    embedder: Embedder,
) -> list[str | None]:
    """A name or None for the first ``count`` sets of crops. It must suit no other of its group."""
    texts = embedder.texts([f"a photo of {phrase}" for phrase in phrases])

    def scores(crops: list[Image.Image]) -> Tensor:
        stamps = [hashlib.sha256(crop.tobytes()).digest() for crop in crops]
        return embedder.images(crops.__getitem__, stamps) @ texts.T

    def checked(own: list[Image.Image], best: int) -> str | None:
        wider = scores(own[:2]).mean(0)  # in a tight crop, a stained cell can look like feathers
        return phrases[best] if (wider > wider[best]).sum() < _IN_CONTEXT else None

    close = scores([_middle(crop) for own in crops for crop in own])
    found = zip(crops[:count], best_phrases(close, [*map(len, crops)], groups), strict=False)
    return [None if best is None else checked(own, best) for own, best in found]


def _middle(crop: Image.Image) -> Image.Image:
    return ImageOps.crop(crop, round(min(crop.size) * (1 - _MIDDLE) / 2))


def best_phrases(scores: Tensor, counts: list[int], classes: list[str]) -> list[int | None]:
    """Each pattern's best phrase or None, given crops×phrases scores and its count and class."""
    lead = scores - _USUAL * scores.mean(0) * min(len(counts) / _ENOUGH, 1)
    lead = functional.layer_norm(lead, lead.shape[1:], eps=1e-12)
    # Among a few phrases, none can be many deviations above the rest.
    room = min((scores.shape[1] - 1) ** 0.5 / 4, 1) if scores.shape[1] > 1 else torch.inf
    found: list[int | None] = []
    means = torch.stack([own.mean(0) for own in lead.split(counts)])
    for at, own in enumerate(lead.split(counts)):
        mean, best = means[at].max(0)
        siblings = [i for i, name in enumerate(classes) if name == classes[at] and i != at]
        is_its_own = bool((means[siblings, best] <= mean - _TELLS_APART * room).all())
        agreeing = int((own[:, best] >= _AGREES * room).sum())
        is_sure = mean >= _STANDS_OUT * room and agreeing >= max(len(own) - 1, 2)
        found.append(int(best) if is_sure and is_its_own else None)
    return found


def load_namer(
    namer: ImageTextLike,
    is_optional: bool,
    device: torch.device,
    cache: CacheLike,
    progress: bool,
    notes: list[str],
) -> Embedder | None:
    """The image-text model. If an optional one cannot be loaded, ``notes`` gets the reason."""
    if is_optional and not has_transformers():
        notes.append('Patterns have no names. For those, pip install "xbottleneck[text]".')
        return None
    try:
        return Embedder(namer, device, cache, progress)
    except UsageError as error:
        if not is_optional:
            raise
        notes.append(f"Patterns have no names. {error}")
        warn(notes[-1])
        return None
