"""The linear layer that makes a classifier's logits, and what it is given."""

import torch
from torch import Tensor, nn

from xbottleneck.backbone.hooks import hooked
from xbottleneck.backbone.probing import probe_input, same_output
from xbottleneck.base.errors import UsageError
from xbottleneck.patterns.places import CellReader


class LastLayer:
    """Found by running the classifier, so it may be in a user's module or in our head."""

    def __init__(self, reader: CellReader) -> None:
        self._reader, classifier = reader, reader.classifier
        linear = [part for part in classifier.modules() if isinstance(part, nn.Linear)]
        calls: list[tuple[nn.Linear, Tensor]] = []
        x = probe_input(reader.shape, 2).to(reader.backbone.device)
        with torch.no_grad():
            with hooked(linear, lambda layer, given: calls.append((layer, given[0].clone())), True):
                logits = classifier.logits(x)
            for layer, given in reversed(calls):
                if isinstance(layer.weight, nn.Parameter) and given.numel() == 2 * given.shape[-1]:
                    own = nn.functional.linear(given.reshape(2, -1), layer.weight, layer.bias)
                    if same_output(as_classes(own.float()), logits, 1e-3):
                        self.layer = layer
                        return
        raise UsageError(
            "remove changes the model's last nn.Linear, but this model's logits do not come "
            "straight from one. Fit a head with xb.wrap_classifier, and audit that."
        )

    def features(self, x: Tensor) -> Tensor:
        """B×D, on the CPU."""
        seen: list[Tensor] = []
        watching = hooked([self.layer], lambda _, given: seen.append(given[0]), True)
        with torch.no_grad(), self._reader.rounding(), watching:
            self._reader.classifier(x)
        return seen[-1].reshape(len(x), -1).float().cpu()

    def weights(self) -> Tensor:
        """Outputs×(D + 1), with the bias last."""
        weight, own = self.layer.weight.float().cpu(), self.layer.bias
        bias = torch.zeros(len(weight)) if own is None else own.float().cpu()
        return torch.cat([weight, bias[:, None]], 1)

    def write(self, weights: Tensor) -> None:
        self.layer.weight.copy_(weights[:, :-1])
        if self.layer.bias is not None:
            self.layer.bias.copy_(weights[:, -1])


def as_classes(logits: Tensor) -> Tensor:
    """A single logit becomes that of the second of two classes."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def logits_from(features: Tensor, weights: Tensor) -> Tensor:
    return as_classes(features @ weights[:, :-1].T + weights[:, -1])
