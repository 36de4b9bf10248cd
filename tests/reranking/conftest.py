import copy

import pytest


@pytest.fixture
def model(reranked_result):
    """A copy of the reranking model, which a test may modify."""
    return copy.deepcopy(reranked_result.model)
