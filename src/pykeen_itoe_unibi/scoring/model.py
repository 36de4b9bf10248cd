"""PyKEEN's ``score_*`` methods for a factorized interaction."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from class_resolver import HintOrType, OptionalKwargs
from pykeen.losses import CrossEntropyLoss
from pykeen.models import ERModel
from pykeen.regularizers import Regularizer, regularizer_resolver
from torch import Tensor

from ..regularizers import Factors, TripleRegularizer
from .interaction import Candidates, FactorizedInteraction, QueryEncoding, Tables


class FactorizedModel(ERModel):
    """Embedding tables and a :class:`FactorizedInteraction`. The ``score_*`` methods have PyKEEN's shapes."""

    interaction: FactorizedInteraction
    loss_default = CrossEntropyLoss
    loss_default_kwargs: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self, *, regularizer: HintOrType[Regularizer] = None, regularizer_kwargs: OptionalKwargs = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.regularizer = regularizer_resolver.make_safe(regularizer, regularizer_kwargs)

    def to_relation_ids(self, directions: Tensor) -> Tensor:
        """Convert directions to the relation ids that the ``score_*`` methods take: (n,) -> (n,)."""
        return directions if self.use_inverse_triples else directions // 2

    def to_directions(self, relation_ids: Tensor) -> Tensor:
        """Convert the relation ids that the ``score_*`` methods take to directions: (n,) -> (n,)."""
        return relation_ids if self.use_inverse_triples else 2 * relation_ids

    def get_entity_rows(self, ids: Tensor | None = None) -> Tables:
        """Return the representations of the entities ``ids``, of shape (n,), or of all."""
        return [representation(indices=ids) for representation in self.entity_representations]

    def get_relation_rows(self, ids: Tensor | None = None) -> Tables:
        """Return the representations of the relations ``ids``, of shape (n,), or of all."""
        return [representation(indices=ids) for representation in self.relation_representations]

    def gather_relations(self, ids: Tensor, look_up: Callable[[Tensor], Tables] | None = None) -> tuple[Tables, Tensor]:
        """Return small tables that cover ``ids``, and each id's row in them. Both ids and rows have shape (n,)."""
        if self.num_relations <= len(ids):
            return self.get_relation_rows(), ids
        # On a GPU, `unique` would synchronize with the host.
        ids, rows = ids.unique(return_inverse=True) if ids.is_cpu else (ids, torch.arange(len(ids), device=ids.device))
        return (look_up or self.get_relation_rows)(ids), rows

    def encode_candidates(self, ids: Tensor | None = None) -> Candidates:
        """Encode the entities ``ids``, of shape (n,), or all."""
        return self.interaction.encode_candidates(self.get_entity_rows(ids))

    def encode_queries(self, hr_batch: Tensor) -> QueryEncoding:
        """Encode the queries of ``score_t``, of shape (n, 2), and update the regularizer."""
        tables, indices = self.gather_relations(hr_batch[:, 1])
        heads = self.get_entity_rows(hr_batch[:, 0])
        encoding = self.interaction.encode_queries(heads, self.interaction.prepare_relations(tables), indices)
        self._update_regularizer(Factors(lambda: encoding.head, lambda: encoding.image, tables, indices))
        return encoding

    def score_with_factors(self, hrt_batch: Tensor) -> tuple[Tensor, Factors]:
        """Return the scores of triples, (n, 3) -> (n,), and the factors that a regularizer needs."""
        tables, indices = self.gather_relations(hrt_batch[:, 1])
        relations = self.interaction.prepare_relations(tables)
        # One lookup for heads and tails, since each lookup creates a dense gradient of the whole table.
        heads, tails = zip(*(x.chunk(2) for x in self.get_entity_rows(hrt_batch[:, 0::2].T.flatten())), strict=True)
        encoding = self.interaction.encode_queries(heads, relations, indices)
        candidates = self.interaction.encode_candidates(tails)
        tail = self.interaction.get_tail_factor(tails, candidates)
        factors = self.create_factors(encoding, tables, relations, indices, tail)
        return self.interaction.score_pairs(encoding.queries, candidates), factors

    def create_factors(
        self, encoding: QueryEncoding, tables: Tables, relations: Any, indices: Tensor, tail: Tensor, rows: Any = None
    ) -> Factors:
        """Collect a batch's factors.

        :param indices: each query's row in the relation ``tables``, shape: (num_queries,).
        :param tail: shape (num_triples, dim).
        :param rows: each triple's query, shape: (num_triples,). None if each triple has its own.
        """

        def compute_preimage() -> Tensor | None:
            return self.interaction.compute_preimage(tail, relations, indices if rows is None else indices[rows])

        head, image = encoding.head, encoding.image
        return Factors(lambda: head, lambda: image, tables, indices, lambda: tail, compute_preimage, rows)

    def _update_regularizer(self, factors: Factors) -> None:
        if isinstance(self.regularizer, TripleRegularizer):
            self.regularizer.update_from_factors(factors)
        elif self.regularizer is not None and self.regularizer.training:
            self.regularizer.update(*factors.list_vectors())

    def score_hrt(self, hrt_batch: Tensor, *, mode: Any = None) -> Tensor:
        """Score triples: (n, 3) -> (n, 1)."""
        self._get_entity_len(mode=mode)  # rejects inductive modes
        scores, factors = self.score_with_factors(hrt_batch)
        self._update_regularizer(factors)
        return scores.unsqueeze(-1)

    def score_t(
        self, hr_batch: Tensor, *, slice_size: int | None = None, mode: Any = None, tails: Tensor | None = None
    ) -> Tensor:
        """Score tails: (n, 2) -> (n, num_tails). ``tails`` has shape (num_tails,) or (n, num_tails)."""
        queries = self.encode_queries(hr_batch).queries

        def score_slice(ids: Tensor | None) -> Tensor:
            if ids is None or ids.ndim == 1:
                return self.interaction.score_entities(queries, self.get_entity_rows(ids))
            candidates = self.encode_candidates(ids.flatten()).reshape(ids.shape)
            return self.interaction.score_pairs(queries.reshape((len(hr_batch), 1)), candidates)

        return self._score_in_slices(score_slice, tails, slice_size, mode)

    def score_h(
        self, rt_batch: Tensor, *, slice_size: int | None = None, mode: Any = None, heads: Tensor | None = None
    ) -> Tensor:
        """Score heads: (n, 2) -> (n, num_heads). ``heads`` has shape (num_heads,) or (n, num_heads)."""
        if heads is not None and heads.ndim > 1:
            return self._score_broadcast(heads, rt_batch[:, :1], rt_batch[:, 1:])
        tables, indices = self.gather_relations(rt_batch[:, 0])
        relations, tails = self.interaction.prepare_relations(tables), self.get_entity_rows(rt_batch[:, 1])
        if self.regularizer is not None and self.regularizer.training:
            self.encode_queries(rt_batch.flip(1))  # the head is unknown, so the penalty uses the tail as a head

        def score_slice(ids: Tensor | None) -> Tensor:
            return self.interaction.score_heads(self.get_entity_rows(ids), relations, indices, tails)

        return self._score_in_slices(score_slice, heads, slice_size, mode)

    def _score_broadcast(self, *columns: Tensor) -> Tensor:
        """Score head, relation and tail ids whose shapes broadcast to (n, m): shape (n, m)."""
        triples = torch.stack(torch.broadcast_tensors(*columns), dim=-1)
        return self.score_hrt(triples.flatten(0, 1)).view(triples.shape[:2])

    def _score_in_slices(self, score_slice: Callable, ids: Tensor | None, slice_size: int | None, mode: Any) -> Tensor:
        """Score the entities ``ids`` of shape (..., m), or all, in slices along the last axis: shape (n, m)."""
        num_entities = self._get_entity_len(mode=mode)
        if not slice_size or slice_size >= (num_entities if ids is None else ids.shape[-1]):
            return score_slice(ids)
        ids = torch.arange(num_entities, device=self.device) if ids is None else ids
        return torch.cat([score_slice(part) for part in ids.split(slice_size, dim=-1)], dim=-1)
