"""The built-in saliency methods and controls, registered as any plugin's are."""

from xbottleneck.attribution import controls, gradients
from xbottleneck.attribution.superpixels import Lime
from xbottleneck.hookspecs import Register, hookimpl


@hookimpl
def register_explainers(register: Register) -> None:
    register("gradcam", gradients.GradCam)
    register("deeplift", gradients.DeepLift)
    register("deepshap", gradients.DeepShap)
    register("gradientshap", gradients.GradientShap)
    register("integrated_gradients", gradients.IntegratedGradients)
    register("lime", Lime)
    register("random", lambda: controls.random_map)
    register("centre", lambda: controls.centre)
