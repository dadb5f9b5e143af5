"""A concept model as an explainer: its concepts' maps, each by its contribution to a class."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import NotApplicable
from xbottleneck.concepts.explain import contributions
from xbottleneck.concepts.heatmaps import concept_grids
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.saliency.request import Request


def concept_map(request: Request) -> Tensor:
    """A concept model's own maps, weighted by each concept's contribution."""
    model = request.model
    if not (isinstance(model, ConceptNetwork) and model.concepts):
        raise NotApplicable("the model has no concepts")
    if request.score.concept is not None:
        raise NotApplicable("it explains a class; a concept's own map is in model.explain")
    maps = []
    for x, target in zip(request.x.split(1), request.target.tolist(), strict=True):
        with torch.no_grad():
            features, grids = concept_grids(model, x)
            encoding = model.encode(features)
            terms = contributions(model, encoding, None, target)[0]
            if terms is not None and request.rival is not None:
                against = contributions(model, encoding, None, request.rival)[0] or []
                terms = [own - other for own, other in zip(terms, against, strict=True)]
        if grids is None or terms is None:
            raise NotApplicable("it needs a spatial map and a linear class layer")
        maps.append((grids * torch.tensor(terms)[:, None, None]).sum(0, keepdim=True))
    return functional.interpolate(torch.stack(maps), request.x.shape[2:], mode="bilinear")[:, 0]
