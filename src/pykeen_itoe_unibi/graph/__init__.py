"""A knowledge graph: its vocabularies, triples, index, statistics and splits."""

lazy from .graph import ROLES, Graph, create_empty_triples, to_label_array
lazy from .index import TripleIndex, to_bidirectional_queries, to_queries, to_triples
lazy from .mirrors import Mirrors, compute_leakage, find_mirrors
lazy from .splits import get_ranking_budget, split_triples
lazy from .statistics import GraphStatistics, relation_shapes
lazy from .vocabulary import DisplayNames, UnknownLabelError, Vocabulary, normalize_label
