"""The built-in saliency methods, controls and metrics, registered as any plugin's are."""

import functools
import math

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.evaluation.trial import BuiltinMetric, register_all
from xbottleneck.saliency import methods, metrics
from xbottleneck.saliency.libragrad import LibraGrad
from xbottleneck.saliency.methods import Lime


@hookimpl
def register_explainers(register: Register) -> None:
    register("gradcam", methods.GradCam)
    register("deeplift", methods.DeepLift)
    register("deepshap", methods.DeepShap)
    register("gradientshap", methods.GradientShap)
    register("integrated_gradients", methods.IntegratedGradients)
    register("libragrad", LibraGrad)
    register("lime", Lime)
    register("random", methods.RandomMap)
    register("centre", lambda: methods.centre)


@hookimpl
def register_metrics(register: Register) -> None:
    of_maps = functools.partial(BuiltinMetric, models=("maps",))
    higher = functools.partial(of_maps, higher_wins=True, limits=(0, 1))
    lower = functools.partial(of_maps, higher_wins=False, limits=(0, math.inf))
    register_all(
        register,
        lower(
            metrics.deletion,
            "the class's probability as the map's best pixels are removed",
            limits=(0, 1),
        ),
        higher(metrics.insertion, "the class's probability as the map's best pixels are restored"),
        higher(metrics.pointing, "the map's peak is on the object"),
        higher(metrics.energy, "the share of the map that is on the object"),
        higher(metrics.weight_sensitivity, "how much the map changes when weights are shuffled"),
        of_maps(metrics.sparsity, "how few pixels hold the map's weight", limits=(0, 1)),
        lower(metrics.completeness_error, "how far the values miss the change in the score"),
        lower(metrics.seconds, "time for one map"),
        lower(metrics.peak_memory, "memory for one map"),
    )
