"""The multilayer perceptron that maps a triple's features to a logit."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad, silu

_HIDDEN_DIM, _DROPOUT = 64, 0.2
#: The logit of an average candidate before training, to which weight decay regularizes it.
_PRIOR_LOGIT = -7.0
#: The bounds on the absolute values of logits and of standardized features.
MAX_LOGIT, _MAX_FEATURE = 40.0, 8.0


class RerankerNetwork(nn.Module):
    """Learns a residual to the two embedding scores, with relation-specific input gains and hidden biases."""

    #: The standardization of the features, shape: (num_features,).
    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, num_relations: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("scale", scale.clone())
        self.gains = nn.Parameter(torch.zeros(num_relations, len(mean)))
        self.biases = nn.Parameter(torch.zeros(num_relations, _HIDDEN_DIM))
        self.first, self.second = nn.Linear(len(mean), _HIDDEN_DIM), nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM)
        self.last = nn.Linear(_HIDDEN_DIM, 1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], num_relations: int) -> Self:
        """Restore a state dict. Relations that an update added get zero gains and biases."""
        with torch.random.fork_rng(devices=[]):
            network = cls(weights["mean"], weights["scale"], num_relations)
        padded = {key: pad(weights[key], (0, 0, 0, num_relations - len(weights[key]))) for key in ("gains", "biases")}
        network.load_state_dict({**weights, **padded})
        return network.requires_grad_(False).eval()

    def standardize(self, features: Tensor) -> Tensor:
        """Center, scale and clip features: (..., num_features) -> (..., num_features)."""
        return (features - self.mean).mul_(self.scale).clamp_(-_MAX_FEATURE, _MAX_FEATURE)

    def forward(self, features: Tensor, relations: Tensor) -> Tensor:
        """Return logits of standardized features: (n, num_candidates, num_features), (n,) -> (n, num_candidates)."""
        gains, biases = (x.index_select(0, relations).unsqueeze(1) for x in (1 + self.gains / 2, self.biases))
        hidden = silu(self.first(features * gains).add_(biases), inplace=not self.training)
        if self.training:  # one dropout mask for all candidates of a query, since the loss compares them
            hidden = hidden * dropout(torch.ones_like(biases), _DROPOUT)
        mean_score = (features[..., :2] / self.scale[:2]).mean(-1)
        return self.last(silu(self.second(hidden), inplace=not self.training)).squeeze(-1) + mean_score + _PRIOR_LOGIT
