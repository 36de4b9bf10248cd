import hashlib
import logging

import pandas as pd

from pykeen_itoe_unibi import GraphFiles
from pykeen_itoe_unibi.migrations import splits


def test_format_1_split_is_restored_with_a_leakage_warning(caplog, monkeypatch):
    edges = [(f"e{i}", "near", f"e{(i + step) % 50}") for i in range(50) for step in (-2, -1, 1, 2)]
    dataset = GraphFiles(pd.DataFrame(edges))
    monkeypatch.setattr(splits.logger, "handlers", [caplog.handler])  # the package's logger may not propagate
    with caplog.at_level(logging.WARNING, splits.logger.name):
        splits.restore_format_1_split(dataset)
    triples = [factory.mapped_triples.tolist() for factory in (dataset.training, dataset.testing, dataset.validation)]
    assert hashlib.sha256(repr(triples).encode()).hexdigest()[:16] == "a832a46fcd151397"
    assert "inflates its metrics" in caplog.text
