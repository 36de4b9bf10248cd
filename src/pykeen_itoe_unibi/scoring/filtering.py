"""Which candidates are eligible for a query."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import TripleIndex, to_triples

#: Positions in a score matrix, as query indices and entities, each of shape (num_cells,).
type Cells = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class CandidateFilter:
    """Excludes known answers, and entities that are not allowed."""

    #: The triples whose answers are excluded.
    excluded: TripleIndex | None = None
    #: A mask of the allowed entities, shape: (num_entities,). None allows all.
    allowed: Tensor | None = None
    #: Known triples whose answers stay eligible, and which a reranker puts first.
    pinned: TripleIndex | None = None

    def find_excluded(self, entities: Tensor, directions: Tensor) -> Cells:
        """Return the excluded answers among the allowed entities, for queries of shape (n,)."""
        if self.excluded is None:
            return entities[:0], entities[:0]
        rows, answers = self.excluded.find_answers(entities, directions)
        if self.allowed is None:
            return rows, answers
        indices = self.allowed[answers].nonzero().flatten()
        return rows[indices], answers[indices]

    def is_eligible(self, entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
        """Whether each answer, of shape (...), passes the filter for its query, which broadcasts: shape (...)."""
        mask = torch.ones_like(answers, dtype=torch.bool) if self.allowed is None else self.allowed[answers]
        if self.excluded is not None:
            mask &= ~self.excluded.contains(to_triples(entities, directions, answers))
        return mask

    def count_allowed(self, num_entities: int) -> int:
        return num_entities if self.allowed is None else int(self.allowed.sum())

    def mask_scores(self, scores: Tensor, excluded: Cells) -> Tensor:
        """Set the scores of ineligible candidates to -inf in place: shape (n, num_entities)."""
        scores[excluded] = -torch.inf
        if self.allowed is not None:
            scores.index_fill_(1, (~self.allowed).nonzero().flatten(), -torch.inf)
        return scores
