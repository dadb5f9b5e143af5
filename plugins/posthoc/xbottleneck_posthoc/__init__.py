"""After "Post-hoc Concept Bottleneck Models" (Yuksekgonul et al., 2023)."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

import xbottleneck as xb


class PostHoc(xb.Bottleneck):
    """A linear probe for each concept, a sparse class layer, and an optional residual.

    The class loss never reaches the probes. Once they are trained, the class layer is solved by an
    elastic net, and then the residual on what that layer leaves.

    Args:
        sparsity: The weight of the elastic net's penalty, beside the mean cross-entropy.
        residual: Add a linear layer from the features to the classes, past the concepts.
        residual_decay: The weight of the squared size of that layer.
    """

    def __init__(
        self,
        in_features: int,
        concepts: xb.Concepts,
        n_classes: int,
        sparsity: float = 1e-3,
        residual: bool = False,
        residual_decay: float = 0.01,
    ) -> None:
        for name, value in (("sparsity", sparsity), ("residual_decay", residual_decay)):
            if not isinstance(value, int | float) or not value > 0:
                raise xb.UsageError(f"{name} must be a number above 0; got {value!r}.")
        if not isinstance(residual, bool):
            raise xb.UsageError(f"residual must be true or false; got {residual!r}.")
        super().__init__(concepts, n_classes, extra_width=in_features * residual)
        self.probes = nn.Linear(in_features, len(concepts.slots))
        self.sparsity, self.residual, self.residual_decay = sparsity, residual, residual_decay

    def encode(self, features: Tensor) -> xb.Encoding:
        return xb.Encoding(self.probes(features), features if self.residual else None)

    def code(self, encoding: xb.Encoding, corrections: Tensor | None) -> Tensor:
        values = self.layout.correct(encoding.logits.detach(), corrections)
        return values if encoding.state is None else torch.cat([values, encoding.state], 1)

    def refine(self, features: Tensor, labels: Tensor, concepts: Tensor) -> None:
        layer, k = self.predictor, self.probes.out_features
        if not isinstance(layer, nn.Linear):
            raise xb.UsageError("A post-hoc head's class layer is linear, so leave out predictor=.")
        features, labels = features[labels >= 0], labels[labels >= 0]
        with torch.no_grad():
            values = self.code(self.encode(features), None)[:, :k]
            weight, bias = _elastic_net(values, labels, layer.out_features, self.sparsity)
            layer.weight[:, :k], layer.bias[:] = weight, bias
        if self.residual:
            rest = _residual(features, labels, values @ weight.T + bias, self.residual_decay)
            layer.weight.data[:, k:] = rest


def _elastic_net(x: Tensor, labels: Tensor, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    strength, mean = 1 / (penalty * len(x)), x.mean(0)
    solver = LogisticRegression(C=strength, l1_ratio=0.99, solver="saga", tol=1e-3, max_iter=300)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        solver.fit((x - mean).cpu().double().numpy(), labels.cpu().numpy())
    weight, bias = x.new_zeros(classes, x.shape[1]), x.new_full((classes,), -1e3)
    bias[solver.classes_] = 0
    rows = solver.classes_[-len(solver.coef_) :]  # two classes have one row, for the second
    weight[rows], bias[rows] = x.new_tensor(solver.coef_), x.new_tensor(solver.intercept_)
    if len(rows) == 1:
        # Half to each, so that the first class has contributions too.
        weight[rows] /= 2
        weight[solver.classes_[:1]] = -weight[rows]
    return weight, bias - weight @ mean


def _residual(features: Tensor, labels: Tensor, logits: Tensor, decay: float) -> Tensor:
    weight = features.new_zeros(logits.shape[1], features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = functional.cross_entropy(logits + features @ weight.T, labels)
        value = value + decay * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach()


@xb.hookimpl
def register_bottlenecks(register: xb.Register) -> None:
    register("posthoc", PostHoc)
