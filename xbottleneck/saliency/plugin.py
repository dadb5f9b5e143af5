"""Registers the built-in saliency methods, their controls and their metrics."""

import math
from dataclasses import replace

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.evaluation.trial import MetricTraits, registering
from xbottleneck.saliency import methods, metrics
from xbottleneck.saliency.libragrad import LibraGrad


@hookimpl
def register_explainers(register: Register) -> None:
    register("gradcam", methods.GradCam)
    register("deeplift", methods.DeepLift)
    register("deepshap", methods.DeepShap)
    register("gradientshap", methods.GradientShap)
    register("integrated_gradients", methods.IntegratedGradients)
    register("libragrad", LibraGrad)
    register("lime", methods.Lime)
    register("random", methods.RandomMap)
    register("centre", methods.centre)


@hookimpl
def register_metrics(register: Register) -> None:
    shares = MetricTraits(models=("maps",), default=True, higher_wins=True, limits=(0, 1))
    add = registering(register, shares)
    add(
        metrics.deletion, "the class's probability as the top pixels are removed", higher_wins=False
    )
    add(metrics.insertion, "the class's probability as the top pixels are restored")
    add(metrics.pointing, "the map's peak is on the object")
    add(metrics.energy, "the share of the map that is on the object")
    add(metrics.weight_sensitivity, "how much the map changes when weights are shuffled")
    add(metrics.sparsity, "how few pixels hold the map's weight", higher_wins=None)
    add = registering(register, replace(shares, higher_wins=False, limits=(0, math.inf)))
    add(metrics.completeness_error, "how far the values miss the change in the score")
    add(metrics.seconds, "time for one map")
    add(metrics.peak_memory, "memory for one map")
