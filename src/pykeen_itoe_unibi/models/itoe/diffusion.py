"""Analyses of ItôE's diffusion: the width of each query, and sampled trajectories."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ...scoring import CandidateFilter, EmbeddingScorer, Queries, TopK, select_top_k
from ...utils import require_count, require_within
lazy from .model import ItoE


def _require_itoe(model: Any) -> None:
    if not isinstance(model, ItoE):
        raise ValueError(f"Only ItoE has a diffusion, unlike {type(model).__name__}.")


def diffusion_table(model: ItoE, triples: Any = None, max_queries: int | None = None) -> pd.DataFrame:
    """Compute the diffusion width of each distinct (head, relation) of some triples.

    :param triples: by default the training triples.
    :param max_queries: the size of a random sample of the queries.
    :return: the columns ``head``, ``relation``, ``width``, and the number of ``tails`` among the training triples and
        the given ones.
    """
    _require_itoe(model)
    graph = model.graph
    ids = graph.triples if triples is None else graph.encode_triples(triples)
    index = graph.index if triples is None else graph.build_index(graph.triples, ids)
    heads, directions, counts = index.list_queries()
    is_selected = torch.isin(index.join_query_ids(heads, directions), index.join_query_ids(ids[:, 0], 2 * ids[:, 1]))
    rows = is_selected.nonzero().flatten()
    if max_queries is not None:
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:max_queries]]
    pairs = torch.stack([heads[rows], directions[rows] // 2], dim=1)
    widths = torch.cat([model.predict_diffusion(batch).cpu() for batch in pairs.split(2**16)])
    table = pd.DataFrame(graph.decode_triples(pairs[:, [0, 1, 0]])[:, :2], columns=["head", "relation"])
    return table.assign(tails=counts[rows].numpy(), width=widths.numpy())


class Trajectories(NamedTuple):
    """The result of :func:`sample_trajectories`."""

    #: Points of the manifold, beginning with the start entity, shape: (samples, steps + 1, coordinates).
    points: Tensor
    #: A row for each sample and step, with the entity that the step's end is decoded to, and its score.
    steps: pd.DataFrame

    def destinations(self, step: int | None = None) -> pd.Series:
        """Return the fraction of the samples at each entity after ``step``, by default the last."""
        return self.steps.entity[self.steps.step == (step or self.steps.step.max())].value_counts(normalize=True)


class _PointScorer(EmbeddingScorer):
    """Scores entities from points of the manifold. A query's entity is an index into ``queries``."""

    queries: Queries

    def encode_queries(self, entities: Tensor, directions: Tensor) -> Queries:
        return self.queries.take(entities)


@torch.no_grad()
def sample_trajectories(
    model: ItoE,
    start: str,
    relations: str | Sequence[str],
    steps: int = 1,
    samples: int = 100,
    seed: int = 0,
    noise: float = 1.0,
    snap: bool = True,
    allow_stay: bool = False,
) -> Trajectories:
    """Follow a relation, or a path of relations, from an entity by seeded stochastic steps.

    :param relations: one label or several. ``^relation`` is the inverse.
    :param steps: how often the path is repeated.
    :param noise: multiplies the diffusion; 0 follows the drift alone.
    :param snap: whether each step starts at the entity that the last one was decoded to, since the drift was learned
        only at entities. Otherwise it starts at the point that was reached.
    :param allow_stay: whether a step may be decoded to the entity that it started at.
    """
    _require_itoe(model)
    require_count("steps", steps)
    require_count("samples", samples)
    require_within("noise", noise, 0)
    path = ([relations] if isinstance(relations, str) else list(relations)) * steps
    require_count("The number of relations", len(path))
    graph, interaction, device = model.graph, model.eval().interaction, model.device
    directions = graph.encode_directions(path).to(device)
    if not model.use_inverse_triples and (directions % 2).any():
        raise ValueError("An inverse step needs a model that was trained with inverse triples.")
    current = graph.encode_trained("entity", [start]).to(device).repeat(samples)
    model.fit_analysis()
    prepared, point_scorer = interaction.prepare_relations(model.get_relation_rows()), _PointScorer(model)
    # Without the reranker, which scores a triple regardless of where the step ended, and so would cancel the noise.
    scorer, trained = model.create_base_scorer(point_scorer), CandidateFilter(None, graph.trained_masks[0].to(device))
    generator, tables, points = torch.Generator().manual_seed(seed), [], [model.get_entity_rows(current)[0]]
    for step, (label, direction) in enumerate(zip(path, directions, strict=True), 1):
        (x, *biases), indices = model.get_entity_rows(current), model.to_relation_ids(direction).expand(samples)
        normal = torch.randn(x.shape, generator=generator).to(x)
        points.append(interaction.take_step([x if snap else points[-1], *biases], prepared, indices, noise * normal))
        queries, top_two = interaction.encode_points(points[-1], prepared, indices, biases[0]), []
        for rows in torch.arange(samples, device=device).split(model.num_entities):
            point_scorer.queries = queries.take(rows)
            top_two.append(select_top_k(scorer, rows - rows[0], direction.expand(len(rows)), 2, trained))
        scores, entities = TopK.concatenate(top_two)
        columns = ((entities[:, :1] == current.cpu()[:, None]) & (not allow_stay and entities.shape[1] > 1)).long()
        current, scores = entities.gather(1, columns)[:, 0].to(device), scores.gather(1, columns)[:, 0]
        decoded = {"entity": graph.entities.labels[current.cpu().numpy()], "score": scores.numpy()}
        tables.append(pd.DataFrame({"sample": range(samples), "step": step, "relation": label, **decoded}))
    table = pd.concat(tables).sort_values(["sample", "step"], ignore_index=True)
    table.attrs["start"] = start
    return Trajectories(interaction.manifold.to_point(torch.stack(points, dim=1)).cpu(), table)
