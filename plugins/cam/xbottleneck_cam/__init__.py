"""The CAM family of the ``grad-cam`` package, as explainers that need no layer names."""

import functools
import io
from contextlib import redirect_stderr
from typing import Any

import numpy as np
import torch

import xbottleneck as xb

_METHODS = {
    "gradcam++": ("GradCAMPlusPlus", "Grad-CAM++", "channels weighted by their positive gradients"),
    "hirescam": ("HiResCAM", "HiResCAM", "each feature times its own gradient"),
    "layercam": ("LayerCAM", "LayerCAM", "each feature times its own positive gradient"),
    "scorecam": ("ScoreCAM", "Score-CAM", "channels weighted by the score of what they mask"),
    "ablationcam": ("AblationCAM", "Ablation-CAM", "channels weighted by the fall without them"),
    "eigencam": ("EigenCAM", "Eigen-CAM", "the first principal component of the feature map"),
}


class Cam:
    """One of ``grad-cam``'s methods, at the request's layer.

    Args:
        eigen_smooth: Keep only the first principal component of the weighted features.
    """

    default = False

    def __init__(self, name: str, /, eigen_smooth: bool = False) -> None:
        self._kind, self.title, self.description = _METHODS[name]
        self.ignores_target, self._eigen_smooth = name == "eigencam", eigen_smooth

    def __call__(self, request: xb.Request) -> np.ndarray:
        # Only now, since it takes seconds and every command loads the plugins.
        import pytorch_grad_cam as cams
        from pytorch_grad_cam.utils.find_layers import replace_layer_recursive
        from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

        score, layer = request.score, request.layer
        options: dict[str, Any] = {"reshape_transform": lambda out: request.to_grid(out).float()}
        if self._kind == "AblationCAM":
            are_first = _has_channels_first(request)
            options["ablation_layer"] = (
                cams.AblationLayer() if are_first else cams.AblationLayerVit()
            )
        method, maps = getattr(cams, self._kind)(score, [layer], **options), []
        try:
            # Score-CAM holds a copy of the image for every channel, so take one image at a time.
            # The slow methods print a progress bar for each.
            with torch.set_grad_enabled(method.uses_gradients), redirect_stderr(io.StringIO()):
                for x, target in zip(request.x.split(1), request.target.tolist(), strict=True):
                    targets = [ClassifierOutputTarget(target)]
                    maps.append(method(x, targets, eigen_smooth=self._eigen_smooth))
        finally:
            method.activations_and_grads.release()
            if "ablation_layer" in options:  # an error leaves it in the layer's place
                replace_layer_recursive(score, options["ablation_layer"], layer)
        return np.concatenate(maps)


def _has_channels_first(request: xb.Request) -> bool:
    outputs: list[torch.Tensor] = []
    with request.layer.register_forward_hook(lambda *given: outputs.append(given[2])):
        request.score(request.x[:1])
    return outputs[0].stride() == request.to_grid(outputs[0]).stride()


@xb.hookimpl
def register_explainers(register: xb.Register) -> None:
    for name in _METHODS:
        register(name, functools.partial(Cam, name))
