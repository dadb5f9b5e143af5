"""The class names that timm knows for its own heads."""

from collections import Counter
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from xbottleneck.names import key


def known_classes(net: Any) -> list[str] | None:
    """The names of a timm model's outputs, if it still has the head of its pretrained weights."""
    config, count = getattr(net, "pretrained_cfg", None), getattr(net, "num_classes", None)
    if not isinstance(config, dict):
        return None
    names, marks = config.get("label_names"), range(count or 0)
    if not isinstance(names, list | tuple):
        subset = infer_imagenet_subset(net) if config.get("num_classes") == count else None
        if subset is None:
            return None
        info = ImageNetInfo(subset)
        names = [info.index_to_description(index).split(",")[0] for index in marks]
    if len(names) != count:
        return None
    # ImageNet has a crane that flies and a crane that lifts.
    uses = Counter(map(key, names))
    return [f"{n} ({i})" if uses[key(n)] > 1 else str(n) for i, n in zip(marks, names, strict=True)]
