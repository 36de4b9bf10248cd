"""Multi-hop queries by beam search. An answer's probability is the largest product along a chain of triples to it."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..graph import to_triples
from ..utils import require_count
from .context import InferenceContext

logger = logging.getLogger(__name__)

#: A hop follows the known triples of this many entities, and predicts this many answers for the beam's entities.
_MAX_TRAVERSED_ENTITIES, _BEAM_SIZE, _NUM_PREDICTED_ANSWERS = 2**16, 128, 80


def search_chains(
    context: InferenceContext, start: Tensor, directions: Tensor, k: int, allowed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the most probable chain from ``start`` (1,) along ``directions`` (num_hops,) to each reachable entity.

    :return: in descending order, the chains' entities (n, num_hops + 1), their log-probabilities (n,), and whether
        all their triples are known (n,).
    """
    scorer, k = context.create_probability_scorer("A multi-hop query"), max(k, _NUM_PREDICTED_ANSWERS)
    chains, scores, is_known = start.view(1, 1), torch.zeros(1, dtype=torch.double), torch.ones(1, dtype=torch.bool)
    for hop, direction in enumerate(directions, 1):
        ends, mask = chains[:_MAX_TRAVERSED_ENTITIES, -1], allowed | (hop < len(directions))
        rows, answers = context.graph.known_index.find_answers(ends, direction.expand(len(ends)))
        rows, answers, beam = rows[mask[answers]], answers[mask[answers]], ends[:_BEAM_SIZE]
        log_odds, predictions = context.select_answers(scorer, beam, direction.expand(len(beam)), k, mask)
        beam_rows, columns = (log_odds > -torch.inf).nonzero().unbind(1)
        scores = torch.cat([scores[rows], scores[beam_rows] + logsigmoid(log_odds[beam_rows, columns].double())])
        is_known = torch.cat([is_known[rows], is_known.new_zeros(len(beam_rows))])
        rows, answers = torch.cat([rows, beam_rows]), torch.cat([answers, predictions[beam_rows, columns]])
        order = scores.argsort(descending=True, stable=True)
        best = order[~torch.from_numpy(pd.Series(answers[order].numpy()).duplicated().to_numpy(copy=True))]
        chains, scores, is_known = torch.cat([chains[rows[best]], answers[best, None]], 1), scores[best], is_known[best]
    return chains, scores, is_known


def answer_multi_hop_query(
    context: InferenceContext, query: Sequence[Any], k: int, include_known: bool, allowed: Tensor
) -> pd.DataFrame:
    """Answer (head, relations, tail) for its missing end, among the mask ``allowed``, of shape (num_entities,)."""
    (head, relations, tail), graph = query, context.graph
    require_count("k", k)
    require_count("The number of relations", len(relations))
    if (head is None) == (tail is None):
        raise ValueError("A multi-hop query gives either its head or its tail.")
    directions = graph.encode_directions(relations)
    start = graph.encode_trained("entity", [tail if head is None else head])
    hops = directions.flip(0) ^ 1 if head is None else directions
    chains, scores, is_known = search_chains(context, start, hops, k, allowed)
    if is_known.any() and not include_known:
        logger.info("%s answers follow from known triples alone; --include-known lists them.", int(is_known.sum()))
    rows = (~is_known | include_known).nonzero().flatten()[:k]
    chains = chains[rows].flip(1) if head is None else chains[rows]
    triples = graph.decode_triples(to_triples(chains[:, :-1], directions, chains[:, 1:]).flatten(0, 1))
    table = pd.DataFrame({"query": 1, "rank": range(1, len(rows) + 1)}).assign(
        head=graph.entities.labels[chains[:, 0].numpy()],
        relation=" / ".join(map(str, relations)),
        tail=graph.entities.labels[chains[:, -1].numpy()],
        score=scores[rows].numpy(),
        probability=scores[rows].exp().numpy(),
        chain=[list(map(tuple, chain)) for chain in triples.reshape(len(rows), len(directions), 3).tolist()],
    )
    return table.assign(known=is_known[rows].numpy()) if include_known else table
