"""The phrases that patterns are named from. Many classes' subjects are not here: only parts."""

ARTEFACT, BACKGROUND, OTHER = "artefact", "background", "other"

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


def _listed(text: str) -> list[str]:
    return [" ".join(phrase.split()) for phrase in text.split(",")]


def _coloured(colours: str, *forms: str) -> list[str]:
    phrases = [form.format(colour) for form in forms for colour in colours.split()]
    return [phrase.replace("a orange", "an orange") for phrase in phrases]


# Each phrase, and its kind.
VOCABULARY = {
    **dict.fromkeys(_listed(_PARTS) + _listed(_TEXTURES), OTHER),
    **dict.fromkeys(_coloured(_COLOURS, "{} feathers", "a {} surface"), OTHER),
    **dict.fromkeys(_coloured("black white grey brown red yellow blue", "a {} head"), OTHER),
    **dict.fromkeys(_coloured("black white brown yellow", "a {} throat", "a {} belly"), OTHER),
    **dict.fromkeys(_coloured("black white grey brown orange", "{} fur"), OTHER),
    **dict.fromkeys(_listed(_BACKGROUNDS) + _coloured(_COLOURS, "a {} background"), BACKGROUND),
    **dict.fromkeys(_listed(_ARTEFACTS), ARTEFACT),
}
