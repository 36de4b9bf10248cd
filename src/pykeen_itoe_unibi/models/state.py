"""What a model has besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from ..graph import Graph, Vocabulary, create_empty_triples
from ..reranking import Calibrator, RerankerState


@dataclass(frozen=True, eq=False)
class InferenceState:
    """A model's graph and fitted post-processing. Fitting and updating replace it in one assignment."""

    graph: Graph
    #: Whether reranking is requested: the setting ``evidence``.
    evidence: bool = False
    #: The held-out triples that the reranker is fitted on, shape: (n, 3).
    validation: Tensor = field(default_factory=create_empty_triples)
    #: Both or neither are None. They are valid for the weights that they were fitted to, so training discards them.
    reranker: RerankerState | None = None
    calibrator: Calibrator | None = None
    #: Whether a fit ran on the present weights. With too few validation triples, it leaves no reranker.
    is_fitted: bool = False

    def with_fit(self, reranker: RerankerState | None, calibrator: Calibrator | None = None) -> Self:
        """Return the state with a reranker, and with ``calibrator`` or else the identity calibrator."""
        calibrator = (calibrator or Calibrator.create_identity(len(self.graph.relations))) if reranker else None
        return replace(self, reranker=reranker, calibrator=calibrator, is_fitted=reranker is not None)

    def with_held_out(self, *parts: Tensor) -> Self:
        """Return the state with further true triples that answers and ranks exclude, each part of shape (n, 3)."""
        return replace(self, graph=self.graph.with_held_out(*parts))

    def serialize_fit(self) -> dict[str, Any]:
        """Return the reranker and the calibrator as plain values and tensors."""
        reranker, calibrator = self.reranker, self.calibrator
        return {"reranker": reranker and reranker.to_dict(), "calibrator": calibrator and vars(calibrator)}

    def with_serialized_fit(self, stored: Mapping[str, Any]) -> Self:
        """Return the state with what :meth:`serialize_fit` returned."""
        reranker, calibrator = stored["reranker"], stored["calibrator"]
        return self.with_fit(reranker and RerankerState.from_dict(reranker), calibrator and Calibrator(**calibrator))

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, which depend on none of this package's classes."""
        labels = {"entities": self.graph.entities.to_tensor(), "relations": self.graph.relations.to_tensor()}
        triples = {"triples": self.graph.triples, "held_out": self.graph.held_out, "validation": self.validation}
        return labels | {name: x.int() for name, x in triples.items()} | self.serialize_fit()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], evidence: bool) -> Self:
        entities = Vocabulary.from_tensor("entity", stored["entities"])
        relations = Vocabulary.from_tensor("relation", stored["relations"])
        triples, held_out, validation = (stored[name].cpu().long() for name in ("triples", "held_out", "validation"))
        return cls(Graph(entities, relations, triples, held_out), evidence, validation).with_serialized_fit(stored)
