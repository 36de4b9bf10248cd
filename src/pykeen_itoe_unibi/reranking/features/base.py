"""The interface of a group of reranker features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...graph import DisplayNames, Graph
from ...scoring import CandidateFilter, Scorer
from ..adjacency import Adjacency


class FeatureContext(NamedTuple):
    """What extractors may read. Features must depend on the training triples only, never on held-out ones."""

    graph: Graph
    #: The training triples, on the model's device.
    adjacency: Adjacency
    #: Shape: (num_entities, dim).
    entity_vectors: Tensor


class TripleBatch(NamedTuple):
    """Triples whose features are computed."""

    #: The embedding scores, with any novelty bias.
    scorer: Scorer
    #: Shape: (n, 3).
    triples: Tensor
    #: The n head queries followed by the n tail queries, each of shape (2n,).
    entities: Tensor
    directions: Tensor
    answers: Tensor
    #: The range of each query's known answers in ``Adjacency.answers``, each of shape (2n,).
    answer_starts: Tensor
    answer_counts: Tensor


class ExplanationRequest(NamedTuple):
    #: A batch of the one triple to explain, and the extractor's features of it, of shape (num_features, 1).
    batch: TripleBatch
    features: Tensor
    #: The triple's logits for alternative values of the extractor's features: (num_features, m) -> (m,).
    compute_logits: Callable[[Tensor], Tensor]
    names: DisplayNames


class Reason(NamedTuple):
    """A row of an explanation."""

    kind: str
    #: The supporting triples as ids, shape: (n, 3).
    path: Tensor
    rule: str
    held: int | None = None
    tried: int | None = None
    #: What the reason adds to the logit.
    weight: float | None = None


class FeatureExtractor(ABC):
    """A group of features, which fits itself, proposes candidates, computes its values and explains them."""

    #: The key of the extractor's state in stored models.
    name: ClassVar[str]
    #: The position of its features among those of the other extractors.
    order: ClassVar[int] = 100
    #: Whether it is cheap enough for a model that only needs probabilities, without reranking.
    is_cheap: ClassVar[bool] = False
    #: The fraction of a shortlist that :meth:`propose` may fill.
    proposal_fraction: ClassVar[float] = 0.0
    #: The minimum increase of the logit for which a reason is shown.
    min_reason_weight: ClassVar[float] = 0.05

    def __init__(self, context: FeatureContext, state: dict[str, Tensor]) -> None:
        """Precompute what depends on the graph and the weights, with the ``state`` that :meth:`fit` returned."""
        self.graph, self.adjacency = context.graph, context.adjacency

    @classmethod
    def fit(cls, context: FeatureContext) -> dict[str, Tensor]:
        """Return the CPU tensors, of any shape, that are stored with the model."""
        return {}

    @classmethod
    def update(cls, context: FeatureContext, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the state for an updated graph, which may have new entities and relations."""
        return state

    @abstractmethod
    def compute(self, batch: TripleBatch) -> Tensor:
        """Return features of shape (num_features, n).

        A triple's features must not depend on the other triples of the batch, nor on whether it is itself known.
        """

    def propose(self, entities: Tensor, directions: Tensor, count: int, candidate_filter: CandidateFilter) -> Tensor:
        """Return eligible candidates for queries of shape (n,): shape (n, count), padded with -1."""
        raise NotImplementedError

    def explain(self, request: ExplanationRequest) -> Iterable[Reason]:
        """Yield the reasons for a triple, the strongest first."""
        return ()
