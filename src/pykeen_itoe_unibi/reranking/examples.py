"""The reranker's training examples: a stratified sample of queries, and the features of their candidates."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import TripleIndex, to_triples
from ..scoring import CandidateFilter, Scorer
from ..utils import hash_keys
from .feature_set import SHORTLIST_SIZE, FeatureSet, get_chunk_size

#: Limits on the sampled queries with a held-out answer, and on their scores.
_MAX_QUERIES, _MAX_SCORES = 32_000, 2**33
#: Uniformly drawn candidates beside a shortlist, which teach the networks that remote triples are improbable.
_NUM_RANDOM_NEGATIVES = 4
#: The shortlist's size if no extractor proposes candidates.
_SMALL_SHORTLIST_SIZE = 32
NUM_FOLDS = 4


class Examples(NamedTuple):
    #: In float16, shape: (num_queries, num_candidates, num_features).
    features: Tensor
    #: Shape: (num_queries,).
    directions: Tensor
    #: Validation triples, and triples that are neither those nor known, shape: (num_queries, num_candidates).
    is_positive: Tensor
    is_unlabelled: Tensor
    #: Assigned by entity pair, since a triple occurs in two queries and may have a mirror. Shape: as the masks.
    folds: Tensor

    def take(self, rows: Tensor) -> Examples:
        """Select the queries at ``rows``, of shape (n,)."""
        return Examples(*(field.index_select(0, rows) for field in self))

    def mask_positives(self, mask: Tensor) -> Examples:
        """Ignore the positives outside ``mask``, of shape (num_queries, num_candidates)."""
        return self._replace(is_positive=self.is_positive & mask)

    @staticmethod
    def concatenate(parts: Iterable[Examples]) -> Examples:
        return Examples(*map(torch.cat, zip(*parts, strict=True)))


class Stratum(NamedTuple):
    examples: Examples
    #: The inverse probability with which its queries were sampled.
    weight: float


def sample_queries(training: TripleIndex, held_out: TripleIndex) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Sample the queries with a held-out answer, with training answers only, and with no answer.

    Yields entities and directions of shape (n,), and the inverse sampling probability, for each non-empty stratum.
    """
    max_size = max(min(_MAX_QUERIES, _MAX_SCORES // training.num_entities), 2000)
    generator, device = torch.Generator().manual_seed(0), training.keys.device
    pools = [(index.keys // index.num_entities).unique_consecutive() for index in (held_out, training)]
    counts = *map(len, pools), training.num_entities * training.num_directions
    for stratum, count in enumerate(counts):
        size = min(max(len(pools[0]) // 2, 4000), max_size // 4) if stratum else max_size
        if count < 2**22:
            sample = torch.randperm(count, generator=generator)[:size].to(device)
        else:
            sample = torch.randint(count, (size,), generator=generator).unique().to(device)
        ids = pools[stratum][sample] if stratum < len(pools) else sample
        for index in (held_out, training)[:stratum]:
            ids = ids[index.count_answers(*training.split_query_ids(ids)) == 0]
        if len(ids):
            yield *training.split_query_ids(ids), count / len(sample)


@torch.no_grad()
def create_examples(
    scorer: Scorer, features: FeatureSet, validation: TripleIndex, entities: Tensor, directions: Tensor
) -> Examples:
    """Compute the features and labels of the candidates of queries of shape (n,)."""
    index, size = features.adjacency.index, SHORTLIST_SIZE if features.proposers else _SMALL_SHORTLIST_SIZE
    order, parts = (directions * index.num_entities + entities).argsort(), []  # queries of one direction share work
    queries = entities[order], directions[order]
    shortlists = features.select_candidates(scorer, *queries, size, CandidateFilter(index))
    chunks = zip(*(x.split(get_chunk_size(shortlists[1])) for x in (*queries, *shortlists)), strict=True)
    for entities, directions, scores, answers in chunks:
        negatives = torch.randint(index.num_entities, (len(answers), _NUM_RANDOM_NEGATIVES)).to(answers.device)
        triples = to_triples(entities[:, None], directions[:, None], torch.cat([answers, negatives], dim=1))
        is_known = index.contains(triples[:, -_NUM_RANDOM_NEGATIVES:])
        is_valid = torch.cat([scores > -torch.inf, (negatives[:, :, None] != answers[:, None]).all(2) & ~is_known], 1)
        is_positive = validation.contains(triples) & is_valid
        folds = hash_keys(hash_keys(triples[..., 0], 30) + hash_keys(triples[..., 2], 30), 30).remainder_(NUM_FOLDS)
        values = features.compute(scorer, triples.flatten(0, 1)).clamp_(-6e4, 6e4).half().T.reshape(*folds.shape, -1)
        parts.append(Examples(values, directions, is_positive, is_valid & ~is_positive, folds.byte()))
    return Examples.concatenate(parts)
