import pytest
import torch

from pykeen_itoe_unibi import Predictor


@pytest.fixture(scope="session")
def predictor(reranked_result):
    return Predictor(reranked_result.model)


@pytest.fixture(scope="session")
def scored_triples(predictor):
    """The score and probability of every possible triple, ordered by head, relation and tail id. Read-only."""
    ids = (torch.arange(len(vocabulary)) for vocabulary in predictor.model.graph.vocabularies)
    return predictor.score_triples(torch.cartesian_prod(*ids))
