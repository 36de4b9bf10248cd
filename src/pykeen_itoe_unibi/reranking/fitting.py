"""Fitting a reranker on validation triples."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..graph import Graph, create_empty_triples
from ..scoring import Scorer
from ..utils import retain_freed_memory
from .budget import select_budget
from .calibration import NUM_COUNTED_ANSWERS, Calibrator, fit_relation_biases
from .examples import Stratum, create_examples, sample_queries
from .feature_set import FeatureSet
from .features import find_extractors
from .reranker import Reranker, RerankerState, create_context
from .scorer import RerankingScorer
from .training import train_ensemble

logger = logging.getLogger(__name__)

#: The validation triples that probabilities need, and that are needed to tell whether reranking improves the order.
MIN_CALIBRATION_TRIPLES, _MIN_RERANKING_TRIPLES = 10, 100


def fit_reranker(
    scorer: Scorer,
    entity_vectors: Tensor,
    graph: Graph,
    validation: Tensor,
    rerank: bool,
    thorough: bool,
    feature_names: Sequence[str] = (),
) -> Reranker | None:
    """Fit a reranker deterministically. Returns None if there are too few validation triples.

    :param entity_vectors: shape (num_entities, dim).
    :param validation: shape (n, 3).
    :param rerank: whether it may order the answers. Otherwise it gives only probabilities, from the cheap features.
    :param feature_names: the extractors to use, in place of the default ones.
    """
    validation = validation[~graph.index.contains(validation)]
    if len(validation) < MIN_CALIBRATION_TRIPLES or not len(graph.triples):
        return None
    device, num_relations, classes = scorer.device, len(graph.relations), find_extractors()
    rerank = rerank and len(validation) >= _MIN_RERANKING_TRIPLES
    with torch.random.fork_rng([device] if device.type == "cuda" else []), retain_freed_memory():
        torch.random.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        context = create_context(graph, entity_vectors, budget := select_budget(graph.index, thorough))
        names = feature_names or [name for name, cls in classes.items() if rerank or cls.is_cheap]
        features = FeatureSet(context, states := {name: classes[name].fit(context) for name in names})
        training, held_out = context.adjacency.index, graph.build_index(validation).to(device)
        samples = sample_queries(training, held_out)
        strata = (Stratum(create_examples(scorer, features, held_out, *x), weight) for *x, weight in samples)
        networks, gain = train_ensemble(list(strata), num_relations)
        weights = [{name: x.cpu() for name, x in network.state_dict().items()} for network in networks]
        state = RerankerState(rerank and gain > 0, budget, states, weights, torch.zeros(num_relations))
        # Without the held-out triples, which are what the biases are fitted to predict.
        identity, graph = Calibrator.create_identity(num_relations), replace(graph, held_out=create_empty_triples())
        unbiased = RerankingScorer(scorer, Reranker(state, features), identity, graph, NUM_COUNTED_ANSWERS)
        state = replace(state, relation_biases=fit_relation_biases(unbiased, training, held_out))
    if rerank:
        outcome = "orders the answers" if gain > 0 else "gives only the probabilities"
        logger.info("Reranking changes the cross-validated MRR by %+.3f, so it %s.", gain, outcome)
    return Reranker(state, features)
