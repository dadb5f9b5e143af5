"""The check of a policy."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xbottleneck.concepts.analyses.curves import accuracy_curve
from xbottleneck.concepts.inquiry import Inquiry, policy_named
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.testing import examples
from xbottleneck.testing.harness import Candidate, examining, repeated, step, untouched


def check_policy(policy: Candidate, **options: Any) -> None:
    """A score for each input and question at every step, determinism, and an untouched model."""
    with examining("policies", policy) as name, step("asking"):
        model, choose = examples.usual("concepts"), policy_named((name, options))

        def checked(inquiry: Inquiry) -> Tensor:
            shared = {"inquiry.open": inquiry.open, "inquiry.corrections": inquiry.corrections}
            with untouched(model, **shared):
                return repeated(
                    lambda: choose(replace(inquiry, generator=torch.Generator().manual_seed(0))),
                    "Draw from inquiry.generator.",
                ).long()

        for size in (1, 24):
            trial = Trial(model, examples.data(), torch.arange(size), cache=False)
            accuracy_curve(trial, trial.concept_values, checked, "concept", 0)
