"""The reranker: its fitted parameters, and the logits that they give on a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..graph import Graph
from ..scoring import Scorer
from .adjacency import Adjacency
from .budget import Budget
from .feature_set import FeatureSet
from .features import FeatureContext, find_extractors
from .network import MAX_LOGIT, RerankerNetwork

#: Triples whose features are computed at a time.
_CPU_FEATURE_BATCH_SIZE, _GPU_FEATURE_BATCH_SIZE = 2**16, 2**19
#: Triples that the networks get at a time on a CPU, so that their activations stay in the cache.
_CPU_NETWORK_BATCH_SIZE = 2**12


def create_context(graph: Graph, entity_vectors: Tensor, budget: Budget) -> FeatureContext:
    """Index ``graph`` on the device of ``entity_vectors``, which have shape (num_entities, dim)."""
    return FeatureContext(graph, Adjacency(graph.index.to(entity_vectors.device), budget), entity_vectors)


@dataclass(frozen=True, eq=False)
class RerankerState:
    """A reranker's fitted parameters, on the CPU."""

    #: Whether the logits order the answers. Otherwise they give only probabilities and explanations.
    orders_answers: bool
    budget: Budget
    #: The state of each feature extractor by name, in the order of their features.
    features: dict[str, dict[str, Tensor]]
    #: The state dict of each network of the ensemble.
    networks: list[dict[str, Tensor]]
    #: Added to the logits, shape: (num_relations,).
    relation_biases: Tensor

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"budget": self.budget._asdict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "budget": Budget(**stored["budget"])})

    def with_graph(self, graph: Graph, entity_vectors: Tensor) -> Self:
        """Return the state for an updated graph, with vectors of shape (num_entities, dim). The networks are kept."""
        context, classes = create_context(graph, entity_vectors, self.budget), find_extractors()
        features = {name: classes[name].update(context, state) for name, state in self.features.items()}
        biases = pad(self.relation_biases, (0, len(graph.relations) - len(self.relation_biases)))
        return replace(self, features=features, relation_biases=biases)


class Reranker:
    """Computes the logit of any triple, from a fitted state and the features of one graph and one set of weights."""

    def __init__(self, state: RerankerState, features: FeatureSet) -> None:
        self.state, self.features, device = state, features, features.adjacency.degrees.device
        self.networks = [RerankerNetwork.from_weights(x, len(state.relation_biases)).to(device) for x in state.networks]
        self.relation_biases = state.relation_biases.to(device)

    @classmethod
    def from_state(cls, state: RerankerState, graph: Graph, entity_vectors: Tensor) -> Self:
        """:param entity_vectors: shape (num_entities, dim)."""
        return cls(state, FeatureSet(create_context(graph, entity_vectors, state.budget), state.features))

    @torch.no_grad()
    def compute_logits(self, scorer: Scorer, triples: Tensor) -> Tensor:
        """Return logits, (n, 3) -> (n,). A known triple gets the logit that it would have if it were unknown."""
        triples = triples.to(scorer.device)
        batch_size = _CPU_FEATURE_BATCH_SIZE if triples.is_cpu else _GPU_FEATURE_BATCH_SIZE
        batches = triples.split(batch_size) if len(triples) else ()
        logits = [self.apply_networks(self.features.compute(scorer, batch), batch[:, 1]) for batch in batches]
        return torch.cat([self.relation_biases[:0], *logits])

    def apply_networks(self, features: Tensor, relations: Tensor) -> Tensor:
        """Return the ensemble's logits: (num_features, n), (n,) -> (n,)."""
        size, logits = _CPU_NETWORK_BATCH_SIZE if relations.is_cpu else len(relations), []
        for batch, batch_relations in zip(features.split(size, dim=1), relations.split(size), strict=True):
            standardized = self.networks[0].standardize(batch.T.contiguous()).unsqueeze(1)
            logits.append(torch.cat([network(standardized, batch_relations) for network in self.networks], 1).mean(1))
        return torch.cat(logits).add_(self.relation_biases[relations]).clamp_(-MAX_LOGIT, MAX_LOGIT)
