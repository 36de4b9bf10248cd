"""Scorers: one interface to the scores and the top-k answers of any model, with or without post-processing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from pykeen.models import Model
from torch import Tensor

from ..graph import to_triples
from ..utils import compute_paired_products, find_row_top_k, require_finite
from .filtering import CandidateFilter
from .interaction import Candidates, Queries
from .model import FactorizedModel
from .tiles import TopKSearch

#: Scores in a batch. On a CPU, a batch of narrow vectors stays in the cache; wide ones need more rows to be efficient.
_CPU_BATCH_SCORES, MAX_BATCH_SCORES = 2**20, 2**26
#: PyKEEN's models may allocate queries x entities x dimension elements in one call.
_MAX_CALL_ELEMENTS = 2**25
_ENTITY_CHUNK_SIZE = 2**14
#: The numbers of queries and of entities from which tiles are faster than complete rows of scores.
_MIN_TILED_QUERIES, _MIN_TILED_ENTITIES = 64, 2**15


class TopK(NamedTuple):
    """The highest scores of each query in descending order, and their entities, each of shape (num_queries, k)."""

    scores: Tensor
    entities: Tensor

    @classmethod
    def concatenate(cls, batches: Iterable[tuple[Tensor, Tensor]]) -> Self:
        return cls(*map(torch.cat, zip(*batches, strict=True)))


class Scorer(ABC):
    """Scores queries, which are given as ``entities`` and ``directions`` of shape (n,)."""

    num_entities: int
    device: torch.device
    #: The number of queries that ``score_all`` should get at a time.
    batch_size: int

    @abstractmethod
    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        """Return unfiltered scores of shape (n, num_entities), which the caller may overwrite."""

    @torch.no_grad()
    def score_answers(self, entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
        """Return the score of one answer to each query: shape (n,)."""
        scores = torch.empty(len(answers), device=self.device)
        for queries, indices, rows in self.iter_batches(entities, directions, self.batch_size):
            scores[indices] = self.score_all(*queries)[rows, answers[indices]].float()
        return scores

    def find_top_k(self, entities: Tensor, directions: Tensor, k: int, candidate_filter: CandidateFilter) -> TopK:
        """Return the k highest scores and their entities, each of shape (n, k). The filter must allow k entities."""
        batches = zip(entities.split(self.batch_size), directions.split(self.batch_size), strict=True)
        scores = (candidate_filter.mask_scores(self.score_all(*x), candidate_filter.find_excluded(*x)) for x in batches)
        return TopK.concatenate(find_row_top_k(x, k) for x in scores)

    def iter_batches(
        self, entities: Tensor, directions: Tensor, batch_size: int
    ) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor, Tensor]]:
        """Deduplicate queries, and batch them in order of direction, so that a batch shares work.

        Yields a batch of distinct queries, the indices of the input queries that it covers, and the batch row of each.
        The last two have shape (m,).
        """
        ids, rows = (directions * self.num_entities + entities).to(self.device).unique(return_inverse=True)
        order, sizes = rows.argsort(), (rows // batch_size).bincount().tolist()
        for start, indices in zip(range(0, len(ids), batch_size), order.split(sizes) if sizes else (), strict=True):
            batch = ids[start : start + batch_size]
            yield (batch % self.num_entities, batch // self.num_entities), indices, rows[indices] - start


class ScorerWrapper(Scorer):
    """Post-processes the scores of an ``inner`` scorer."""

    def __init__(self, inner: Scorer) -> None:
        self.inner, self.num_entities, self.device = inner, inner.num_entities, inner.device
        self.batch_size = inner.batch_size


class EmbeddingScorer(Scorer):
    """Scores with a factorized model, whose candidates are encoded once, on construction."""

    @torch.no_grad()
    def __init__(self, model: FactorizedModel) -> None:
        self.model, self.num_entities, self.device = model.eval(), model.num_entities, model.device
        # In chunks, since encoding a whole table at once needs temporaries of twice its size.
        chunks = zip(*(table.split(_ENTITY_CHUNK_SIZE) for table in model.get_entity_rows()), strict=True)
        self.candidates = Candidates.concatenate(map(model.interaction.encode_candidates, chunks), self.num_entities)
        dim, max_size = self.candidates.vectors.shape[1], MAX_BATCH_SCORES // self.num_entities
        # On a CPU, a large batch takes at most a quarter of the candidates' memory.
        cpu_size = min(max(_CPU_BATCH_SCORES // self.num_entities, dim, 32), max(max_size, dim) // 4)
        self.batch_size = max(min(cpu_size if self.device.type == "cpu" else 4096, max_size), 1)

    def encode_queries(self, entities: Tensor, directions: Tensor) -> Queries:
        """Encode tail queries of shape (n,), or head queries too if the model has inverse relations."""
        return self.model.encode_queries(torch.stack([entities, self.model.to_relation_ids(directions)], 1)).queries

    @torch.no_grad()
    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        def score_tails(rows: Any) -> Tensor:
            queries = self.encode_queries(entities[rows], directions[rows])
            return self.model.interaction.score_all(queries, self.candidates)

        if self.model.use_inverse_triples:
            return score_tails(slice(None))
        rt_batch = torch.stack([directions // 2, entities], dim=1)
        return _score_by_side(directions, score_tails, lambda rows: FactorizedModel.score_h(self.model, rt_batch[rows]))

    def should_tile(self, num_queries: int, can_prune: bool = False) -> bool:
        """Whether tiles are faster than complete rows. With ``can_prune``, they are on a small graph too."""
        is_large = num_queries >= _MIN_TILED_QUERIES and (can_prune or self.num_entities >= _MIN_TILED_ENTITIES)
        vectors = self.candidates.vectors
        return is_large and vectors.is_cpu and vectors.element_size() >= 4 and self.model.use_inverse_triples

    @torch.no_grad()
    def find_top_k(self, entities: Tensor, directions: Tensor, k: int, candidate_filter: CandidateFilter) -> TopK:
        is_selective = candidate_filter.count_allowed(self.num_entities) < 0.7 * self.num_entities
        if not self.should_tile(len(entities), can_prune=is_selective or self.model.interaction.link is not None):
            return super().find_top_k(entities, directions, k, candidate_filter)
        search = TopKSearch(self.model.interaction, self.candidates, candidate_filter, k)
        return TopK.concatenate(
            search.find_top_k(self.encode_queries(*batch), candidate_filter.find_excluded(*batch))
            for batch in zip(entities.split(search.batch_size), directions.split(search.batch_size), strict=True)
        )

    @torch.no_grad()
    def score_answers(self, entities: Tensor, directions: Tensor, answers: Tensor) -> Tensor:
        if not self.model.use_inverse_triples:
            entities, relations, answers = to_triples(entities, directions, answers).unbind(1)
            directions = 2 * relations
        vectors = self.candidates.vectors
        scores = vectors.new_empty(len(answers))
        for batch, indices, rows in self.iter_batches(entities, directions, 2**21 // vectors.shape[1]):
            queries, tails = self.encode_queries(*batch), answers[indices]
            products = compute_paired_products(queries.vectors, vectors, rows, tails)
            terms = queries.take_terms(rows), self.candidates.take_terms(tails)
            scores[indices] = self.model.interaction.convert_products(products, *terms)
        return scores


class PyKEENScorer(Scorer):
    """Scores with any model, through its ``predict_t`` and ``predict_h``."""

    def __init__(self, model: Model, batch_size: int | None = None, slice_size: int | None = None, mode: Any = None):
        self.model, self.num_entities, self.device = model.eval(), model._get_entity_len(mode=mode), model.device
        dim = sum(math.prod(r.shape) for r in getattr(model, "entity_representations", ())) or 1
        self.batch_size = batch_size or min(max(MAX_BATCH_SCORES // 16 // self.num_entities, 1), 256)
        self.options = {"mode": mode, "slice_size": slice_size or max(_MAX_CALL_ELEMENTS // self.batch_size // dim, 1)}

    def score_all(self, entities: Tensor, directions: Tensor) -> Tensor:
        pairs, model = torch.stack([entities, directions // 2], dim=1), self.model
        scores = _score_by_side(
            directions,
            lambda rows: model.predict_t(pairs[rows], **self.options),
            lambda rows: model.predict_h(pairs[rows].flip(1), **self.options),
        )
        # A model may mask candidates with -inf. Unlike filtered ones, they still count as candidates.
        return require_finite(scores.clamp_min(torch.finfo(scores.dtype).min))


def _score_by_side(directions: Tensor, score_tails: Callable, score_heads: Callable) -> Tensor:
    """Score the tail and the head queries separately, each by a function of their mask: (n,) -> (n, num_entities)."""
    is_head = directions % 2 == 1
    parts = [score(mask) for score, mask in ((score_tails, ~is_head), (score_heads, is_head)) if mask.any()]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)[is_head.argsort(stable=True).argsort()]
