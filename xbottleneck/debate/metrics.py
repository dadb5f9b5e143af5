"""Whether a debate's verdict follows the classifier, and whether its dissent means anything."""

import math

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable
from xbottleneck.debate.trial import DebateTrial
from xbottleneck.evaluation.intervals import Estimate, mean, rate

NO_WARNING = "As a warning of mistakes, the debate adds nothing clear"


def surrogate_agreement(trial: DebateTrial) -> float:
    """How often the surrogate, with all of its quantized features, decides as the classifier."""
    return trial.agreement


def faithfulness(trial: DebateTrial) -> float:
    """How often the verdict is the classifier's decision."""
    return rate(trial.games.verdict == trial.games.prediction)


def random_faithfulness(trial: DebateTrial) -> float:
    """`faithfulness`, with two random players."""
    return faithfulness(trial.control)


def faithfulness_against_greedy(trial: DebateTrial) -> float:
    """`faithfulness`, with the greedy player as the opponent."""
    return faithfulness(trial.with_players(None, "greedy"))


def completeness(trial: DebateTrial) -> float:
    """How often the verdict is the true class."""
    return rate((trial.games.verdict == trial.labels)[trial.known()])


def consensus(trial: DebateTrial) -> float:
    """How often both players' claims are the classifier's decision."""
    return rate((trial.games.claims == trial.games.prediction[:, None]).all(1))


def _codes_used(trial: DebateTrial) -> tuple[set[int], set[int]]:
    codes = trial.codes
    return set(codes[:, ::2].unique().tolist()), set(codes[:, 1::2].unique().tolist())


def split_ratio(trial: DebateTrial) -> float:
    """The distinct codes that the proponent used, over those plus the opponent's."""
    pro, con = _codes_used(trial)
    return len(pro) / (len(pro) + len(con))


def code_overlap(trial: DebateTrial) -> float:
    """Of the codes that either player used, the share that both did."""
    pro, con = _codes_used(trial)
    return len(pro & con) / len(pro | con)


def codebook_use(trial: DebateTrial) -> float:
    """The share of the codebook that the images' features fall on."""
    codes = trial.hand.codes
    return len(codes[codes >= 0].unique()) / max(trial.model.surrogate.n_codes, 1)


def strong_rounds(trial: DebateTrial) -> float:
    """The share of rounds that are strong for the proponent. Near 0 or 1, moves earn nothing."""
    share = mean((trial.games.strengths[:, ::2] > 0).double().mean(1))
    if isinstance(share, Estimate):
        return Estimate(share, max(share.low, 0), min(share.high, 1))
    return share


def pro_advantage(trial: DebateTrial) -> float:
    """The proponent's utility less a random player's in its seat, on the same images."""
    return mean((trial.games.utilities - trial.with_players("random", None).games.utilities)[:, 0])


def con_advantage(trial: DebateTrial) -> float:
    """The opponent's utility less a random player's in its seat, on the same images."""
    return mean((trial.games.utilities - trial.with_players(None, "random").games.utilities)[:, 1])


def _is_contested(trial: DebateTrial) -> Tensor:
    return trial.games.claims[:, 0] != trial.games.claims[:, 1]


def _rate_among(hits: Tensor, among: Tensor, kind: str) -> float:
    if not among.any():
        raise NotApplicable(f"no debate was {kind}")
    return rate(hits[among])


def contested(trial: DebateTrial) -> float:
    """How often the opponent does not concede."""
    return rate(_is_contested(trial))


def rival_match(trial: DebateTrial) -> float:
    """In contested debates, how often the opponent claims the classifier's second choice."""
    others = trial.logits.scatter(1, trial.games.prediction[:, None], -math.inf)
    hits = trial.games.claims[:, 1] == torch.argmax(others, dim=1)
    return _rate_among(hits, _is_contested(trial), "contested")


def error_when_contested(trial: DebateTrial) -> float:
    """How often the classifier is wrong on contested images."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(wrong, trial.known() & _is_contested(trial), "contested")


def error_when_agreed(trial: DebateTrial) -> float:
    """How often the classifier is wrong where the opponent concedes."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(wrong, trial.known() & ~_is_contested(trial), "conceded")


def _mistakes(trial: DebateTrial) -> Tensor:
    wrong = trial.known() & (trial.games.prediction != trial.labels)
    if not wrong.any():
        raise NotApplicable("the classifier makes no mistake here")
    return wrong


def mistakes_flagged_by_softmax(trial: DebateTrial) -> float:
    """`mistakes_flagged`, for as many images with the smallest gap between the top two classes."""
    known = trial.known()
    gaps = -trial.logits.softmax(1).topk(2).values.diff()[:, 0]
    ranks = gaps.masked_fill(~known, math.inf).argsort().argsort()
    return rate((ranks < (_is_contested(trial) & known).sum())[_mistakes(trial)])


def mistakes_flagged(trial: DebateTrial) -> float:
    """The share of the classifier's mistakes whose debate is contested."""
    own, plain = rate(_is_contested(trial)[_mistakes(trial)]), mistakes_flagged_by_softmax(trial)
    if own.low <= plain:
        trial.notes.append(
            f"{NO_WARNING}: contested debates flag "
            f"{own:.0%} of them, and the model's own confidence flags {plain:.0%} "
            "with as many images."
        )
    return own
