"""ItôE and UniBi for PyKEEN.

Public names are imported lazily: PyKEEN imports this package while it is itself partially initialized, and the
command line must print its help without importing PyTorch.
"""

import sys

from .integration.registration import install_hooks
from .migrations import FORMAT_1_MODULES
lazy from .data.benchmarks import YAGO310DR, FB15k237Full, WN18RRFull
lazy from .data.graphs import GraphFiles
lazy from .data.reader import read_queries, read_triples
lazy from .data.synthetic import clustered_graph, skewed_graph, structure
lazy from .graph import Graph, relation_shapes
lazy from .inference.calibration import calibrate, expected_calibration_error, reliability
lazy from .inference.export import entity_vectors, export, query_vectors
lazy from .inference.metrics import evaluate, rank_triples, relation_metrics, summarise, summarise_by
lazy from .inference.predictor import Predictor, discover, explain, predict, rules, score_triples
lazy from .integration.evaluator import FastRankBasedEvaluator
lazy from .integration.loop import OneVsAllTrainingLoop
lazy from .models.itoe.diffusion import diffusion_table, sample_trajectories
lazy from .models.itoe.interaction import ItoEInteraction
lazy from .models.itoe.model import ItoE
lazy from .models.unibi.interaction import UniBiInteraction
lazy from .models.unibi.model import UniBi, imbalance
lazy from .models.unibi.spectra import add_identity_relations, identity_error, relation_matrix, relation_spectra
lazy from .recipes import recipe
lazy from .regularizers import DURARegularizer, N3Regularizer
lazy from .scoring import NoveltyBias
lazy from .storage import load, save
lazy from .workflows.compare import compare
lazy from .workflows.report import report
lazy from .workflows.train import train
lazy from .workflows.update import update

__all__ = [
    "DURARegularizer", "FB15k237Full", "FastRankBasedEvaluator", "Graph", "GraphFiles", "ItoE", "ItoEInteraction",
    "N3Regularizer", "NoveltyBias", "OneVsAllTrainingLoop", "Predictor", "UniBi", "UniBiInteraction", "WN18RRFull",
    "YAGO310DR", "add_identity_relations", "calibrate", "clustered_graph", "compare", "diffusion_table", "discover",
    "entity_vectors", "evaluate", "expected_calibration_error", "explain", "export", "identity_error", "imbalance",
    "load", "predict", "query_vectors", "rank_triples", "read_queries", "read_triples", "recipe", "relation_matrix",
    "relation_metrics", "relation_shapes", "relation_spectra", "reliability", "report", "rules", "sample_trajectories",
    "save", "score_triples", "skewed_graph", "structure", "summarise", "summarise_by", "train", "update",
]  # fmt: skip

# Pickles name our classes as attributes of `public`, so that they do not depend on the package's layout.
for _module in ("public", *FORMAT_1_MODULES):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]

install_hooks()
