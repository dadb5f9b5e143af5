"""Registers the built-in saliency methods, their controls and their metrics."""

import math
from dataclasses import replace

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.evaluation.trial import MetricTraits, registering
from xbottleneck.saliency import controls, known_answers, methods, metrics, perturbing
from xbottleneck.saliency.libragrad import LibraGrad
from xbottleneck.saliency.rollout import Rollout


@hookimpl
def register_explainers(register: Register) -> None:
    register("gradcam", methods.GradCam)
    register("saliency", methods.Saliency)
    register("input_x_gradient", methods.InputXGradient)
    register("smoothgrad", methods.SmoothGrad)
    register("guided_backprop", methods.GuidedBackprop)
    register("deeplift", methods.DeepLift)
    register("deepshap", methods.DeepShap)
    register("gradientshap", methods.GradientShap)
    register("integrated_gradients", methods.IntegratedGradients)
    register("libragrad", LibraGrad)
    register("rollout", Rollout)
    register("occlusion", perturbing.Occlusion)
    register("lime", perturbing.Lime)
    register("kernelshap", perturbing.KernelShap)
    register("random", controls.RandomMap)
    register("centre", controls.Centre)
    register("edges", controls.Edges)
    register("activation", controls.Activation)


@hookimpl
def register_metrics(register: Register) -> None:
    shares = MetricTraits(models=("maps",), default=True, higher_wins=True, limits=(0, 1))
    add = registering(register, replace(shares, higher_wins=False))
    add(metrics.deletion, "the class's probability as the top pixels are removed")
    add(metrics.road, "deletion, with the removed pixels filled from their neighbours")
    add = registering(register, shares)
    add(metrics.insertion, "the class's probability as the top pixels are restored")
    add(metrics.pointing, "the map's peak is on the object")
    add(metrics.energy, "the share of the map that is on the object")
    add(metrics.weight_sensitivity, "how much the map changes when weights are shuffled")
    add(metrics.sparsity, "how few pixels hold the map's weight", higher_wins=None)
    add = registering(register, replace(shares, default=False))
    add(known_answers.mosaic, "the share of the map in the target's tile, of four")
    add(known_answers.single_deletion, "the map ranks 16 cells as hiding them does", limits=(-1, 1))
    add(known_answers.planted_mark, "the map's peak is on the mark that decides the target")
    add = registering(register, replace(shares, higher_wins=False, limits=(0, math.inf)))
    add(metrics.completeness_error, "how far the values miss the change in the score")
    add(metrics.seconds, "time for one map", is_cost=True)
    add(metrics.peak_memory, "memory for one map", is_cost=True)
