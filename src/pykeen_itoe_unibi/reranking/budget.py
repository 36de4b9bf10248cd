"""Limits that bound the reranker's work, whatever the size and the hubs of the graph."""

from typing import NamedTuple

from ..graph import TripleIndex


class Budget(NamedTuple):
    #: An entity's maximum total number of walks after each step: to find a pair's paths, and to mine rules.
    pair_walks: tuple[int, ...]
    rule_walks: tuple[int, ...]
    #: Rule mining stops after this many walks, or this many pairs of a path type and a direction of its source.
    max_mined_walks: int
    max_mined_trials: int
    #: The known answers of a query that a candidate is compared with.
    max_compared_answers: int
    #: The maximum product of the similarity vectors' dimension and the mean degree.
    max_similarity_cost: int


QUICK = Budget((64, 32, 48), (512, 2048, 1024, 1024), 2**25, 2**29, 16, 2**11)
THOROUGH = Budget((128, 320, 48), (512, 4096, 8192, 1024), 2**27, 2**31, 1000, 2**15)


def select_budget(index: TripleIndex, thorough: bool) -> Budget:
    """A small graph always gets the thorough budget, unless it is so dense that nearly every walk becomes a path."""
    return THOROUGH if thorough or len(index.keys) <= min(2**17, index.num_entities**2 / 20) else QUICK
