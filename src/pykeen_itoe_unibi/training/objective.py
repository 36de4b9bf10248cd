"""The 1-vs-all objective of a batch, for factorized models and for any other PyKEEN model."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from pykeen.models import ERModel, Model
from pykeen.regularizers import Regularizer
from pykeen.utils import upgrade_to_sequence
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..regularizers import Factors, TripleRegularizer
from ..scoring import Candidates, FactorizedModel, Tables
from ..utils.kernels import supports_bfloat16
from .batches import Batch
from .gradients import EmbeddingLookup
from .losses import TiledLoss, create_row_loss
from .options import TrainingOptions


class Objective:
    """Computes the loss of a batch, with the regularization term in training mode.

    :param model: the model.
    :param options: the training options.
    :param mode: PyKEEN's inductive mode.
    :raises ValueError: if the model's loss or the precision is not supported.
    """

    def __init__(self, model: Model, options: TrainingOptions, mode: Any = None) -> None:
        self.model, self.options, self.mode, self.has_inverses = model, options, mode, model.use_inverse_triples
        self.loss, self.lookup = create_row_loss(model.loss), EmbeddingLookup(model)
        self.regularizers = [module for module in model.modules() if isinstance(module, TripleRegularizer)]
        self.has_other_regularizers = sum(isinstance(x, Regularizer) for x in model.modules()) > len(self.regularizers)
        #: Whether the loss is computed from encoded queries and candidates, and not from PyKEEN's scoring methods.
        self.is_factorized = isinstance(model, FactorizedModel) and self.has_inverses
        allows_bfloat16 = isinstance(model, FactorizedModel) and model.interaction.tolerates_bfloat16
        if options.precision == "bfloat16" and not allows_bfloat16:
            raise ValueError(f"{type(model).__name__} does not support precision='bfloat16'; use precision='auto'.")
        dtype = next(model.parameters()).dtype
        is_faster = allows_bfloat16 and dtype == torch.float32 and supports_bfloat16(model.device)
        uses_bfloat16 = options.precision == "bfloat16" or (options.precision == "auto" and is_faster)
        #: The dtype of the large matrix products.
        self.dtype = torch.bfloat16 if uses_bfloat16 else dtype

    def __call__(self, batch: Batch) -> Tensor:
        """Compute the weighted loss of the batch's triples. shape: ()."""
        # DURA and N3 penalize triples. In training mode they would also penalize the lookups of the candidates.
        for regularizer in self.regularizers:
            regularizer.eval()
        try:
            if self.is_factorized:
                terms = [self._compute_factorized_loss(batch)]
            elif self.has_inverses:
                terms = [self._compute_generic_loss(batch, batch.directions, predicts_heads=False)]
            else:
                sides = enumerate(batch.select_queries(batch.directions % 2 == side) for side in (0, 1))
                terms = [self._compute_generic_loss(x, x.directions // 2, bool(i)) for i, x in sides if len(x.heads)]
        finally:
            for regularizer in self.regularizers:
                regularizer.train(self.model.training)
        loss, penalty = (sum(rest, first) for first, *rest in zip(*terms, strict=True))
        if self.model.loss.reduction == "sum":
            loss = loss / batch.mean_weights.max().clamp_min(1e-12)
        if self.has_other_regularizers:
            penalty = penalty + self.model.collect_regularization_term() * batch.mean_weights.sum()
        return (loss + penalty).reshape(())

    def _compute_factorized_loss(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Compute the loss and the DURA or N3 penalty from encoded queries and candidates. shape: () each."""
        model, interaction = self.model, self.model.interaction
        (heads, encoded_heads), (tails, encoded_tails), *sampled = self._encode_entities(batch)
        candidates = sampled[0][1] if sampled else interaction.encode_candidates(model.get_entity_rows())
        if self.options.relation_prediction:
            relations, index = model.get_relation_rows(), batch.directions
        else:
            gather_rows = partial(self.lookup.gather_rows, model.relation_representations)
            relations, index = model.gather_relations(batch.directions, gather_rows)
        prepared = interaction.prepare_relations(relations)
        encoding = interaction.encode_queries(heads, prepared, index, encoded_heads)

        tail_scores = interaction.score_pairs(encoding.queries.take(batch.rows), encoded_tails)
        tiled_loss = TiledLoss(self.loss, batch, tail_scores, interaction.score_pairs(encoding.queries, encoded_heads))
        loss = tiled_loss.from_products(encoding.queries, candidates, interaction.link, self.dtype)

        tail_factor = interaction.get_tail_factor(tails, encoded_tails)
        factors = model.create_factors(encoding, relations, prepared, index, tail_factor, batch.rows)
        if model.regularizer is not None and not isinstance(model.regularizer, TripleRegularizer):
            model.regularizer.update(*factors.list_vectors())
        if self.options.relation_prediction:
            with torch.autocast(loss.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                scores = interaction.score_relations(heads, prepared, model.num_relations, encoded_tails, batch.rows)
            loss = loss + self._compute_relation_loss(scores.to(loss.dtype), index[batch.rows], batch)
        return loss, self._compute_penalty(lambda: factors, batch)

    def _encode_entities(self, batch: Batch) -> list[tuple[Tables, Candidates]]:
        """Return the embeddings, shape: (num_ids, ...), and the encoding of the heads, the tails and any candidates."""
        ids = [x for x in (batch.heads, batch.tails, batch.candidates) if x is not None]
        tables, encode = self.model.entity_representations, self.model.interaction.encode_candidates
        if batch.heads.is_cpu and tables[0].shape[0] > 64:  # the copies of one merged call cost more than three calls
            return [(rows, encode(rows)) for rows in (self.lookup.gather_rows(tables, x) for x in ids)]
        rows, sizes = self.lookup.gather_rows(tables, torch.cat(ids)), [len(x) for x in ids]
        return list(zip(zip(*(x.split(sizes) for x in rows), strict=True), encode(rows).split(sizes), strict=True))

    def _compute_generic_loss(self, batch: Batch, relations: Tensor, predicts_heads: bool) -> tuple:
        """Compute the loss and the DURA or N3 penalty, shape: () each, with PyKEEN's scoring methods.

        :param relations: shape: (num_queries,), the model's relation ids.
        :param predicts_heads: whether the batch consists of head queries for a model without inverse relations.
        """
        model, queries = self.model, torch.stack([batch.heads, relations], dim=1)
        triples = torch.cat([queries[batch.rows], batch.tails.unsqueeze(1)], dim=1)
        self_loops = torch.cat([queries, queries[:, :1]], dim=1)
        if predicts_heads:
            triples, scores = triples.flip(1), model.score_h(queries.flip(1), heads=batch.candidates, mode=self.mode)
        else:
            scores = model.score_t(queries, tails=batch.candidates, mode=self.mode)
        exact_scores = model.score_hrt(torch.cat([triples, self_loops]), mode=self.mode).flatten()
        loss = TiledLoss(self.loss, batch, *exact_scores.split([len(triples), len(self_loops)])).from_scores(scores)
        if self.options.relation_prediction:
            scores = model.score_r(triples[:, 0::2], mode=self.mode)
            loss = loss + self._compute_relation_loss(scores, triples[:, 1], batch)
        return loss, self._compute_penalty(lambda: _create_factors(model, triples, self.mode), batch)

    def _compute_penalty(self, get_factors: Callable[[], Factors], batch: Batch) -> Tensor | float:
        """Compute the weighted DURA or N3 penalty. shape: ()."""
        if not (self.regularizers and self.model.training):
            return 0.0
        # A PyKEEN model may have one regularizer for entities and a copy for relations. A triple is penalized once.
        regularizer, factors = self.regularizers[0], replace(get_factors(), triple_weights=batch.mean_weights)
        return regularizer.weight * regularizer.compute_penalty(factors)

    def _compute_relation_loss(self, scores: Tensor, relations: Tensor, batch: Batch) -> Tensor:
        """Compute the relation prediction loss. shape: (num_triples, num_relations), (num_triples,) -> ()."""
        losses = cross_entropy(scores, relations, reduction="none")
        return self.options.relation_prediction * (losses * batch.mean_weights).sum()


def _create_factors(model: ERModel, triples: Tensor, mode: Any) -> Factors:
    """Create the regularizer's factors. shape: (num_triples, 3) -> (num_triples, dim) each.

    For a bilinear score, Rᵀh and R t are its gradients with respect to t and h.
    """
    if isinstance(model, FactorizedModel):
        return model.score_with_factors(triples)[1]
    h, r, t = model._get_representations(*triples.unbind(1), mode=mode)
    compute_score = cache(lambda: model.interaction(h, r, t).sum())

    def concatenate(representations: Any) -> Tensor:
        tensors = [x.reshape(len(triples), -1) for x in upgrade_to_sequence(representations)]
        return torch.cat([x.abs() if x.is_complex() else x for x in tensors], dim=1)

    def differentiate(inputs: Any) -> Tensor:
        return concatenate(torch.autograd.grad(compute_score(), inputs, create_graph=True))

    index = torch.arange(len(triples), device=triples.device)
    head, tail = partial(concatenate, h), partial(concatenate, t)
    return Factors(head, partial(differentiate, t), [concatenate(r)], index, tail, partial(differentiate, h))
