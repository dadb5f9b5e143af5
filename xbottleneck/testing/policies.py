"""The check of a policy."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xbottleneck.concepts.inquiry import Inquiry, policy_named
from xbottleneck.concepts.questions import Questions
from xbottleneck.testing import examples
from xbottleneck.testing.harness import Candidate, examining, repeated, step, untouched


def check_policy(policy: Candidate, **options: Any) -> None:
    """A score for each input and question at every step, determinism, and an untouched model."""
    with examining("policies", policy) as name, step("asking"):
        data, model, choose = (
            examples.data(),
            examples.usual("concepts"),
            policy_named((name, options)),
        )
        questions = Questions.of(model.concepts, "concept")
        for size in (1, 24):
            x = examples.inputs(size)
            truth = answers, _ = data.concept_values[:size], data.labels[:size]
            is_open = torch.ones(size, len(questions), dtype=torch.bool)
            given = torch.full_like(answers, torch.nan)
            with torch.no_grad():
                encoding = model.encode(model.embed(x))
                for _ in range(len(questions)):
                    parts = model.head, encoding, questions, is_open, given, torch.Generator()
                    ask = functools.partial(_seeded, choose, Inquiry(*parts, truth))
                    shared = {"inquiry.open": is_open, "inquiry.corrections": given}
                    with untouched(model, **shared):
                        asked = repeated(ask, "Draw from inquiry.generator.").long()
                    is_open = is_open.scatter(1, asked[:, None], False)
                    given = torch.where(questions.slots[asked], answers, given)


def _seeded(choose: Callable[[Inquiry], Tensor], inquiry: Inquiry) -> Tensor:
    return choose(replace(inquiry, generator=torch.Generator().manual_seed(0)))
