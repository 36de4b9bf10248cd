"""Filtered rank-based metrics of labelled triples."""

import numpy as np
import pytest
from pykeen.datasets import UMLS

import pykeen_itoe_unibi as kg


@pytest.mark.parametrize("name", ["UniBi", "ItoE"])
def test_metrics_match_pipeline_and_weighted_group_means(trained_results, name):
    result, dataset = trained_results[name], UMLS()
    skipped_triples = [["virus", "isa", "unknown"], *dataset.training.triples[:7]]
    metrics = kg.evaluate(result.model, [*dataset.testing.triples, *skipped_triples])
    assert metrics["mrr"] == pytest.approx(result.get_metric("mrr"))
    assert (metrics["triples_ranked"], metrics["triples_with_unknown_labels"]) == (661, 1)
    assert metrics["triples_trained_on"] == 7
    assert [metrics[f"filtered_{x}"] for x in ("training", "held_out", "known", "evaluated")] == [5216, 652, 0, 661]
    assert kg.evaluate(result.model, skipped_triples, include_trained=True)["triples_ranked"] == 7
    for grouping in ("relation", "class"):
        table = kg.relation_metrics(result.model, dataset.testing, grouping)
        assert np.average(table.mrr, weights=table.triples_ranked) == pytest.approx(metrics["mrr"])
