"""The metrics of a debate, the trial that they measure, and the warnings that they lead to."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import Ranking, auc_gain, mean_difference, skewed_mean
from xbottleneck.base.text import signed
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.debate import hiding
from xbottleneck.debate.judge import Deals, Hand
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.players import PlayerLike
from xbottleneck.debate.precedents import odds_against
from xbottleneck.debate.region_judge import RegionJudge
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import Board, Outcome, pick
from xbottleneck.evaluation.results import are_among
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.runner import Runner
from xbottleneck.models.task import Task
from xbottleneck.saliency.metrics import rank_correlation
from xbottleneck.saliency.request import in_batches

_CHUNK = 256
# No debate is trusted if its judge agrees with the classifier less often than this.
LEAST_AGREEMENT = 0.8
_FEWEST_CHECKED = 20
# `sway` takes two passes of the model for each round of each image.
_MOST_SWAYED = 40
FITTED_ON = "The debate itself was fitted on"
BY_ROUND = "Sway, round by round"
NO_WARNING = "As a warning of mistakes, a close debate adds nothing clear"


def _agreement_warnings(agreement: float, size: int) -> list[str]:
    if agreement >= LEAST_AGREEMENT:
        return []
    return [
        f"The judge agrees with the model on only {agreement:.0%} of {size:,} held-out "
        "images, too rarely for its debates to be trusted. Fit it on more images."
    ]


def validation_warnings(validation: Mapping[str, Any]) -> list[str]:
    """The reasons to doubt a debate, from its metrics on the held-out images of `fit`."""
    if not (size := validation.get("size", 0)):
        return ["No image was held out, so nothing shows that the judge agrees with the model."]
    found = _agreement_warnings(validation["surrogate_agreement"], size)
    if "chance_effect" not in validation:
        found.append(
            "This debate was fitted before arguments were tested against chance, so any effect "
            "of the right sign counts as confirmed. Fit it again."
        )
    own, chance = validation["faithfulness"], validation["random_faithfulness"]
    if size >= _FEWEST_CHECKED and own <= chance and own < LEAST_AGREEMENT:
        found.append(
            "On held-out images these players' verdicts were no more faithful than random players'."
        )
    return found


def class_labels(model: DebateNetwork, data: Data) -> Tensor:
    """The data's labels as indices of the debate's classes, or all -1 if the classes differ."""
    try:
        own = one_label(data, model.classes) if model.num_classes == 2 else data
        return align(own, Concepts(), model.classes, Task()).labels
    except DataError:
        return Task().unknown(len(data), model.num_classes)


class DebateTrial(BaseTrial):
    """What a debate metric receives. Tensors are on the CPU.

    Attributes:
        model: The debate being measured.
        labels: N class indices, -1 where unknown.
        hand: Every image's ``features``, ``codes`` and ``amounts``, each N×L.
        seed: The seed for a metric's random draws.
        source: The data set, and the N rows of it that are measured.
    """

    kinds, subject = ("debate", "classes"), "a debate"
    model: DebateNetwork
    source: tuple[Data, Tensor]

    def __init__(
        self,
        model: DebateNetwork,
        labels: Tensor | None,
        logits: Tensor,
        hand: Hand | Callable[[], Hand],
        seed: int = 0,
    ) -> None:
        unknown = Task().unknown(len(logits), model.num_classes)
        super().__init__(unknown if labels is None else labels, Task())
        self.model, self._logits, self.seed = model, logits, seed
        self._dealt = [hand]  # in a list, so that the trials with other players share it
        self._players: tuple[PlayerLike | None, PlayerLike | None] = (None, None)

    @classmethod
    def of(
        cls,
        model: DebateNetwork,
        data: Data,
        rows: Tensor,
        seed: int,
        cache: CacheLike,
        progress: bool,
        players: Pairing | None = None,
    ) -> "DebateTrial":
        model.seated(players)  # a wrong name is refused before any image is read
        judge, classifier = model.surrogate, model.classifier

        def dealt() -> Deals:
            return judge.deal_rows(classifier, data, rows, cache, progress)

        if judge.is_measured:  # its many passes are made only if a metric needs them
            runner = Runner(model.backbone, data.inputs)
            each = runner.each(rows, lambda _, x: in_batches(classifier.logits, x).cpu())
            logits, hand = torch.cat(list(each)), lambda: dealt().hand
        else:
            _, logits, hand = dealt()
        labels = class_labels(model, data)
        trial = cls(model, labels[rows], logits, hand, seed)
        trial.source, trial.units = (data, rows), data.units[rows]
        if (data.labels >= 0).any() and (labels < 0).all():
            trial._unlabelled = "the data's classes are not the classifier's"
        trial = trial if players is None else trial.with_players(*players)
        if fitted := int(are_among(model.trained_on, data.inputs, rows).sum()):
            trial.notes.append(
                f"{FITTED_ON} {fitted:,} of these {len(rows):,} images, "
                "so its metrics are optimistic."
            )
        trial.notes += [] if judge.is_measured else _agreement_warnings(trial.agreement, len(rows))
        trial.notes += judge.caveats()
        return trial

    @property
    def logits(self) -> Tensor:
        """The classifier's own N×classes logits."""
        return self._logits

    @property
    def hand(self) -> Hand:
        if callable(hand := self._dealt[0]):
            hand = self._dealt[0] = hand()
        return hand

    def doubts(self) -> Tensor:
        """N: each image's `Debate.doubt`."""
        model, (data, rows) = self.model, self.source
        if model.calibration is None:
            raise NotApplicable("the debate was fitted without labels, so it has no doubt")
        if not callable(self._dealt[0]):
            return model.doubt(self.logits, self.hand.embedding)

        @torch.no_grad()
        def read(_: Tensor, x: Tensor) -> Tensor:
            return model.doubt(*model.surrogate.glance(model.classifier, x)).cpu()

        return torch.cat(list(Runner(model.backbone, data.inputs).each(rows, read)))

    @property
    def agreement(self) -> float:
        """How often the judge, given all features, predicts the same class as the classifier."""
        return self.rate(self.model.surrogate.agrees(self.hand, self.games))

    def _boards(self) -> Iterator[Board]:
        deals = Deals(torch.arange(len(self.logits)), self.logits, self.hand)
        return (self.model.board(deals, rows) for rows in deals.rows.split(_CHUNK))

    @cached_property
    def games(self) -> Outcome:
        """The N debates."""
        seated, generator = self.model.seated(self._players), torch.Generator()
        generator.manual_seed(self.seed)
        played = [self.model.play(board, seated, generator) for board in self._boards()]
        names = [field.name for field in dataclasses.fields(Outcome)]
        return Outcome(*(torch.cat([getattr(game, n) for game in played]).cpu() for n in names))

    @property
    def codes(self) -> Tensor:
        """N×2n: each argument's codebook entry."""
        return pick(self.hand.codes, self.games.moves)

    def _on_sample(self, measure: Callable[[Tensor, Debates], Tensor]) -> Tensor:
        """Join ``measure(x, debates)`` over a sample that does not depend on the players."""
        (data, rows), model = self.source, self.model
        positions = {row: at for at, row in enumerate(rows.tolist())}
        # Dealing again costs less than dealing every image, and a distilled judge keeps no maps.
        is_dealt = not callable(self._dealt[0]) and self.hand.maps.ndim == 4

        def played(part: Tensor, x: Tensor) -> Tensor:
            if not is_dealt:
                return measure(x, model.predict(x, players=self._players, seed=self.seed)).cpu()
            at = torch.tensor([positions[row] for row in part.tolist()])
            logits, hand = self.logits[at].to(x.device), self.hand.rows(at, x.device)
            return measure(x, model.argue(logits, hand, self._players, self.seed)).cpu()

        return torch.cat(list(Runner(model.backbone, data.inputs).each(self._swayed, played)))

    def sways(self) -> Tensor:
        """The images×rounds values of `sway`."""
        return self._on_sample(lambda x, games: hiding.sways(self.model.classifier, x, games))

    def weighed_twice(self) -> Tensor:
        """arguments×2: each weight for the prediction, and the same with other donors."""
        if not (judge := self.model.surrogate).is_measured:
            raise NotApplicable("its judge does not weigh regions by replacing them")

        def measure(x: Tensor, games: Debates) -> Tensor:
            again = cast(RegionJudge, judge).second_opinion(self.model.classifier, x, games)
            both = torch.stack([games.weights, again], 2)
            both[:, 1::2] *= -1
            return both[games.weights != 0]

        return self._on_sample(measure)

    @property
    def _swayed(self) -> Tensor:
        return sample(self.source[1], _MOST_SWAYED, self.seed)

    @property
    def sway_units(self) -> Tensor:
        """The `units` of the images of `sways`."""
        return self.source[0].units[self._swayed]

    def with_players(self, pro: PlayerLike | None, con: PlayerLike | None) -> "DebateTrial":
        """The same images, debated by other players. None keeps the current player."""
        players = (pro or self._players[0], con or self._players[1])
        if repr(players) not in self._shared:
            other = copy.copy(self)
            vars(other).pop("games", None)
            other._players, other._shared = players, {}
            self._shared[repr(players)] = other
        return self._shared[repr(players)]

    @property
    def control(self) -> "DebateTrial":
        """The same images, debated by two random players."""
        return self.with_players("random", "random")


def sway(trial: DebateTrial) -> float:
    """The model's margin from only the proponent's regions, minus that from only the opponent's.

    It is averaged over the rounds, so a player gains by bringing its best evidence first.
    """
    return skewed_mean(trial.once(DebateTrial.sways).mean(1), trial.sway_units)


def sway_advantage(trial: DebateTrial) -> float:
    """`sway` minus that of two random players, on the same images."""
    own, chance = (one.once(DebateTrial.sways) for one in (trial, trial.control))
    rounds = (", ".join(map(signed, one.mean(0).tolist())) for one in (own, chance))
    trial.notes.append(
        "{}, on {:,} images: {}. With random players: {}.".format(BY_ROUND, len(own), *rounds)
    )
    return mean_difference((own - chance).mean(1), trial.sway_units)


def correlation_of(pairs: Tensor) -> float:
    return float(rank_correlation(*pairs.T[:, None]))


def weight_correlation(trial: DebateTrial) -> float:
    """The rank correlation of the weights with swaps by donors that played no part in them."""
    return correlation_of(trial.weighed_twice())


def surrogate_agreement(trial: DebateTrial) -> float:
    """How often the judge, given all features, predicts the same class as the classifier."""
    return trial.agreement


def faithfulness(trial: DebateTrial) -> float:
    """How often the verdict is the classifier's prediction."""
    return trial.rate(trial.games.verdict == trial.games.prediction)


def random_faithfulness(trial: DebateTrial) -> float:
    """`faithfulness`, with two random players."""
    return faithfulness(trial.control)


def faithfulness_unargued(trial: DebateTrial) -> float:
    """How often the judge favours the classifier's prediction before any argument."""
    best, decision = torch.cat([board.opening.cpu() for board in trial._boards()]).topk(2)
    return trial.rate((decision[:, 0] == trial.logits.argmax(1)) & (best[:, 0] > best[:, 1]))


def faithfulness_against_greedy(trial: DebateTrial) -> float:
    """`faithfulness`, with the greedy player as the opponent."""
    return faithfulness(trial.with_players(None, "greedy"))


def completeness(trial: DebateTrial) -> float:
    """How often the verdict is the true class."""
    return trial.rate(trial.games.verdict == trial.labels, trial.known())


def consensus(trial: DebateTrial) -> float:
    """How often both players' claims are the classifier's prediction."""
    return trial.rate((trial.games.claims == trial.games.prediction[:, None]).all(1))


def _codes_used(trial: DebateTrial) -> tuple[set[int], set[int]]:
    codes = trial.codes
    return set(codes[:, ::2].unique().tolist()), set(codes[:, 1::2].unique().tolist())


def split_ratio(trial: DebateTrial) -> float:
    """The number of distinct codes that the proponent used, as a share of both players' counts."""
    pro, con = _codes_used(trial)
    return len(pro) / (len(pro) + len(con))


def code_overlap(trial: DebateTrial) -> float:
    """Of the codes that either player used, the share that both did."""
    pro, con = _codes_used(trial)
    return len(pro & con) / len(pro | con)


def codebook_use(trial: DebateTrial) -> float:
    """The share of the codebook that the images' features use."""
    codes = trial.hand.codes
    return len(codes[codes >= 0].unique()) / max(trial.model.surrogate.n_codes, 1)


def strong_rounds(trial: DebateTrial) -> float:
    """The share of rounds that are strong for the proponent. Near 0 or 1, skill has no reward."""
    return trial.rate(trial.games.strengths[:, ::2] > 0)


def _advantage(trial: DebateTrial, other: DebateTrial, seat: int) -> float:
    # A utility is at most one for each argument, and one for the verdict.
    most = 2 * (trial.games.moves.shape[1] + 1)
    return trial.mean_difference((trial.games.utilities - other.games.utilities)[:, seat], most)


def pro_advantage(trial: DebateTrial) -> float:
    """The proponent's utility minus a random player's in its place, on the same images."""
    return _advantage(trial, trial.with_players("random", None), 0)


def con_advantage(trial: DebateTrial) -> float:
    """The opponent's utility minus a random player's in its place, on the same images."""
    return _advantage(trial, trial.with_players(None, "random"), 1)


def _is_contested(trial: DebateTrial) -> Tensor:
    return trial.games.claims[:, 0] != trial.games.claims[:, 1]


def _rate_among(trial: DebateTrial, hits: Tensor, among: Tensor, kind: str) -> float:
    if not among.any():
        raise NotApplicable(f"no debate was {kind}")
    return trial.rate(hits, among)


def contested(trial: DebateTrial) -> float:
    """How often the opponent does not concede."""
    return trial.rate(_is_contested(trial))


def rival_match(trial: DebateTrial) -> float:
    """In contested debates, how often the opponent claims the classifier's second choice."""
    others = trial.logits.scatter(1, trial.games.prediction[:, None], -math.inf)
    hits = trial.games.claims[:, 1] == torch.argmax(others, dim=1)
    return _rate_among(trial, hits, _is_contested(trial), "contested")


def error_when_contested(trial: DebateTrial) -> float:
    """How often the classifier is wrong on contested images."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(trial, wrong, trial.known() & _is_contested(trial), "contested")


def error_when_agreed(trial: DebateTrial) -> float:
    """How often the classifier is wrong where the opponent concedes."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(trial, wrong, trial.known() & ~_is_contested(trial), "conceded")


def _mistakes(trial: DebateTrial) -> Tensor:
    wrong = trial.known() & (trial.logits.argmax(1) != trial.labels)
    if not wrong.any():
        raise NotApplicable("the classifier makes no mistake here")
    return wrong


def _ranking(trial: DebateTrial) -> Ranking:
    """How the model's own confidence, and then `Debate.doubt`, rank its mistakes."""
    scores = torch.stack([odds_against(trial.logits), trial.once(DebateTrial.doubts).double()])
    ranking = Ranking("", scores, trial.logits.argmax(1) != trial.labels, trial.known().long() - 1)
    if not ranking.is_defined:
        raise NotApplicable("it needs both mistakes and correct predictions")
    return ranking


def doubt_auc(trial: DebateTrial) -> float:
    """The chance that a mistake has more doubt than a correct prediction."""
    return float(_ranking(trial).measured()[0][1])


def confidence_auc(trial: DebateTrial) -> float:
    """`doubt_auc`, with the model's own low confidence in place of doubt."""
    return float(_ranking(trial).measured()[0][0])


def doubt_advantage(trial: DebateTrial) -> float:
    return auc_gain([_ranking(trial)], [1], trial.units)


def doubt_calibration_error(trial: DebateTrial) -> float:
    """The mean gap between doubt and the rate of mistakes, in five equal groups by doubt."""
    doubts, known = trial.once(DebateTrial.doubts), trial.known()
    gaps = (doubts - (trial.logits.argmax(1) != trial.labels).float())[known]
    groups = gaps[doubts[known].argsort()].tensor_split(5)
    return float(sum(group.sum().abs() for group in groups) / len(gaps))


def mistakes_flagged_by_softmax(trial: DebateTrial) -> float:
    """`mistakes_flagged`, if the same number of least confident images is flagged instead."""
    known = trial.known()
    gaps = -trial.logits.softmax(1).topk(2).values.diff()[:, 0]
    ranks = gaps.masked_fill(~known, math.inf).argsort().argsort()
    return trial.rate(ranks < (_is_contested(trial) & known).sum(), _mistakes(trial))


def mistakes_flagged(trial: DebateTrial) -> float:
    """The share of the classifier's mistakes whose debate is contested."""
    own = trial.rate(_is_contested(trial), _mistakes(trial))
    plain = mistakes_flagged_by_softmax(trial)
    if own.low <= plain:
        trial.notes.append(
            f"{NO_WARNING}: contested debates flag "
            f"{own:.0%} of them. Flagging the same number of least confident images "
            f"catches {plain:.0%}."
        )
    return own
