"""Tiled top-k search and tiled ranking, compared with dense score matrices."""

import pytest
import torch
from oracles import create_random_factory, create_random_model

from pykeen_itoe_unibi.scoring import CandidateFilter, compute_ranks, ranking, scorer, select_top_k, tiles

VARIANTS = ["O2", "euclidean", "sphere", "poincare", "paper-hyperboloid"]
NUM_ENTITIES, NUM_QUERIES = 203, 300


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    """Split a small graph into several tiles. With the default sizes, tiling would need 2^15 entities."""
    torch.manual_seed(0)
    monkeypatch.setattr(tiles, "_MAX_TILE_CANDIDATES", 48)
    monkeypatch.setattr(tiles, "MAX_TILE_QUERIES", 100)
    monkeypatch.setattr(ranking, "MAX_TILE_QUERIES", 100)
    monkeypatch.setattr(scorer, "_MIN_TILED_ENTITIES", 1)


def create_queries(model, allowed_fraction):
    """Draw random queries, and a filter that allows a fraction of the entities. ``None`` disables filtering.

    :return: entities and directions of shape (NUM_QUERIES,), the filter, and the unfiltered and filtered scores, of
        shape (NUM_QUERIES, NUM_ENTITIES).
    """
    entities, directions = torch.randint(NUM_ENTITIES, (NUM_QUERIES,)), torch.randint(4, (NUM_QUERIES,))
    entities[0] = directions[0] = 0
    pairs = torch.stack([entities, directions // 2], 1)
    scores = torch.where(directions[:, None] % 2 == 0, model.predict_t(pairs), model.predict_h(pairs.flip(1))).detach()
    if allowed_fraction is None:
        return entities, directions, CandidateFilter(), scores, scores
    # The first query has at most two eligible candidates.
    known = model.graph.build_index(model.graph.triples, torch.tensor([[0, 0, t] for t in range(2, NUM_ENTITIES)]))
    allowed, filtered_scores = torch.rand(NUM_ENTITIES) < allowed_fraction, scores.clone()
    filtered_scores[known.find_answers(entities, directions)] = filtered_scores[:, ~allowed] = -torch.inf
    return entities, directions, CandidateFilter(known, allowed), scores, filtered_scores


@pytest.mark.parametrize(("allowed_fraction", "k"), [(None, 2), (0.7, 3), (0.7, 60), (0.02, 9), (0, 1)])
@pytest.mark.parametrize(
    ("variant", "inverse", "novelty"), [*((x, True, 0) for x in VARIANTS), ("O2", True, 1), ("O2", False, 0)]
)
def test_top_k_matches_dense_scores(variant, inverse, novelty, allowed_fraction, k, monkeypatch):
    search_calls, find_top_k = [], tiles.TopKSearch.find_top_k
    monkeypatch.setattr(tiles.TopKSearch, "find_top_k", lambda *args: search_calls.append(1) or find_top_k(*args))
    model = create_random_model(variant, create_random_factory(NUM_ENTITIES, 2, 3000, inverse), novelty=novelty)
    entities, directions, candidate_filter, _, expected = create_queries(model, allowed_fraction)
    scores, answers = select_top_k(model.create_scorer(), entities, directions, k, candidate_filter)
    torch.testing.assert_close(scores, expected.topk(k).values.float())
    is_valid = scores.isfinite()
    torch.testing.assert_close(expected.gather(1, answers)[is_valid].float(), scores[is_valid])
    assert bool(search_calls) == (inverse and not novelty and allowed_fraction != 0)
    assert is_valid.all() == (allowed_fraction is None)
    if variant == "O2" and k < 10:  # with a larger k, rounding errors may swap adjacent answers
        assert torch.equal(answers[is_valid], expected.topk(k).indices[is_valid])
    assert all(len(set(row[mask].tolist())) == mask.sum() for row, mask in zip(answers, is_valid, strict=True))


@pytest.mark.parametrize("allowed_fraction", [None, 0.7])
@pytest.mark.parametrize("variant", ["O2", "euclidean", "poincare"])
def test_ranks_match_dense_scores_and_duplicate_embeddings_tie(variant, allowed_fraction):
    model = create_random_model(variant, create_random_factory(NUM_ENTITIES, 2, 3000))
    for table in model.entity_representations.parameters():
        table.data[100:200] = table.data[:100]
    entities, directions, candidate_filter, scores, filtered_scores = create_queries(model, allowed_fraction)
    answers = torch.randint(NUM_ENTITIES, (NUM_QUERIES, 1))
    true_scores = scores.gather(1, answers)
    filtered_scores = filtered_scores.scatter(1, answers, true_scores)
    optimistic_ranks = (filtered_scores > true_scores + 1e-6).sum(1) + 1
    pessimistic_ranks = (filtered_scores >= true_scores - 1e-6).sum(1)
    expected = torch.stack([optimistic_ranks, pessimistic_ranks, filtered_scores.isfinite().sum(1)])
    actual = compute_ranks(model.create_scorer(), (entities, directions, answers[:, 0]), candidate_filter)
    assert torch.equal(actual[2], expected[2]) and (pessimistic_ranks > optimistic_ranks).float().mean() > 0.5
    # The SIMD kernels of sinh and log round a tensor's trailing elements differently, which breaks some ties.
    assert (actual - expected).abs().max() <= 1
    assert (actual != expected).any(0).sum() <= (9 if variant == "poincare" else 0)
