"""Filtered ranks and top-k answers of many queries, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..utils import retain_freed_memory
from .filtering import CandidateFilter
from .scorer import EmbeddingScorer, Scorer, TopK
from .tiles import MAX_TILE_QUERIES, TiledScorer

#: Scores that are compared at a time.
_CPU_COMPARISONS, _GPU_COMPARISONS = 2**19, 2**26
#: Answers that are requested from a scorer at a time.
_MAX_BATCH_ANSWERS = 2**20


@retain_freed_memory()
@torch.no_grad()
def select_top_k(
    scorer: Scorer, entities: Tensor, directions: Tensor, k: int, candidate_filter: CandidateFilter
) -> TopK:
    """Return the scores and the entities of the best answers to queries of shape (n,), best first.

    Both are on the CPU, with shape (n, min(k, num_entities)). Positions without a candidate have the score -inf.
    """
    scores = torch.full((len(entities), min(k, scorer.num_entities)), -torch.inf, device=scorer.device)
    answers, k = torch.zeros_like(scores, dtype=torch.long), min(k, candidate_filter.count_allowed(scorer.num_entities))
    batches = scorer.iter_batches(entities, directions, _MAX_BATCH_ANSWERS // max(k, 64) + 1) if k else ()
    for queries, indices, rows in batches:
        top_scores, top_answers = scorer.find_top_k(*queries, k, candidate_filter)
        scores[indices, :k], answers[indices, :k] = top_scores[rows].float(), top_answers[rows]
    return TopK(scores.cpu(), answers.cpu())


@torch.no_grad()
def compute_ranks(
    scorer: Scorer,
    queries: tuple[Tensor, Tensor, Tensor],
    candidate_filter: CandidateFilter,
    on_progress: Callable[[int], object] = lambda count: None,
) -> Tensor:
    """Return the optimistic rank, the pessimistic rank and the number of candidates of each answer: shape (3, n).

    :param queries: entities, directions and answers, each of shape (n,).
    """
    entities, directions, answers = (x.to(scorer.device) for x in queries)
    ranks, num_allowed = answers.new_empty(3, len(answers)), candidate_filter.count_allowed(scorer.num_entities)
    tiled, batch_size = None, scorer.batch_size
    if isinstance(scorer, EmbeddingScorer) and scorer.should_tile(len(answers)) and num_allowed:
        tiled = TiledScorer(scorer.model.interaction, scorer.candidates, candidate_filter.allowed)
        encode_queries, batch_size = scorer.encode_queries, MAX_TILE_QUERIES
    # The ranked answer always counts as a candidate, even if the filter excludes it.
    is_filtered = ~candidate_filter.is_eligible(entities, directions, answers)
    for batch, indices, rows in scorer.iter_batches(entities, directions, batch_size):
        excluded = candidate_filter.find_excluded(*batch)
        if tiled is None:
            scores = scorer.score_all(*batch)
            true_scores, tiles = scores[rows, answers[indices]], iter([candidate_filter.mask_scores(scores, excluded)])
        else:
            true_scores = tiled.score_answers(encoded := encode_queries(*batch), rows, answers[indices])
            tiles = tiled.score_all(encoded, excluded)
        num_above, num_not_below = torch.stack([_count_greater(tile, rows, true_scores) for tile in tiles]).sum(0)
        num_eligible, extra = num_allowed - excluded[0].bincount(minlength=len(batch[0]))[rows], is_filtered[indices]
        ranks[:, indices] = torch.stack([num_above + 1, num_not_below + extra, num_eligible + extra])
        on_progress(len(indices))
    return ranks


def _count_greater(scores: Tensor, rows: Tensor, thresholds: Tensor) -> Tensor:
    """Count the scores of ``rows`` that are > and >= their threshold: (m, num_columns), (n,), (n,) -> (2, n)."""
    size, counts = max((_CPU_COMPARISONS if rows.is_cpu else _GPU_COMPARISONS) // scores.shape[1], 1), []
    # Floats are summed several times as fast as booleans, and exactly up to 2^24.
    is_exact_as_float = scores.shape[1] < 2**24 and scores.element_size() >= 4
    for chunk, chunk_thresholds in zip(rows.split(size), thresholds[:, None].split(size), strict=True):
        selected = scores.index_select(0, chunk)
        mask = torch.empty_like(selected, dtype=None if is_exact_as_float else torch.bool)
        counts.append(torch.stack([op(selected, chunk_thresholds, out=mask).sum(1) for op in (torch.gt, torch.ge)]))
    return torch.cat(counts, dim=1).long()
