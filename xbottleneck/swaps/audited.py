"""The interface through which other methods read an audit, without importing `auditing`."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.models.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.swaps.findings import Finding
from xbottleneck.swaps.subject import SubjectLike

# Where the subject's masks come from, the data that they belong to, and its shuffled rows.
SubjectSource = tuple[SubjectLike, Data, Tensor]


@runtime_checkable
class AuditLike(Protocol):
    """The members of `Audit` that concept models and debates use. `Audit` documents them."""

    classifier: FrozenClassifier
    classes: list[str]
    identity: str
    dictionary: Dictionary
    patterns: list[Pattern]

    @property
    def network(self) -> ClassifierHolder: ...

    @property
    def shortcuts(self) -> list[Finding]: ...

    @property
    def suspects(self) -> list[Pattern]: ...

    @property
    def follows(self) -> dict[str, list[str]]: ...

    def subject_source(self, fallback: SubjectSource) -> SubjectSource | None: ...


def require_audit(given: object, name: object = "audit=") -> Any:
    if not isinstance(given, AuditLike):
        raise UsageError(
            f"{name} is not an audit, but a {type(given).__name__}. Make one with xb.audit, or "
            "`xbottleneck audit`."
        )
    return given
