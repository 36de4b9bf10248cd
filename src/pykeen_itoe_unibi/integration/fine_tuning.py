"""Fine-tuning after a graph update: a short run that oversamples the new triples and replays old ones.

The new triples are down-weighted to compensate for the oversampling, which would otherwise inflate the popularity of
their entities.
"""

from typing import Any

import torch
from pykeen.training.callbacks import TrainingCallback
from torch import Tensor
from torch.nn.functional import pad

from ..data.labelled import clone_factory
from ..graph import Graph, to_bidirectional_queries
from ..models import GraphModel
from .loop import OneVsAllTrainingLoop

#: The fraction of a full run's epochs is this multiple of the fraction of changed triples, clamped to these bounds.
_EPOCH_MULTIPLIER, _MIN_EPOCH_FRACTION, _MAX_EPOCH_FRACTION = 2.0, 0.015, 0.18
#: Each round trains on all new triples and on a different sample of old triples.
_MIN_ROUNDS = 8
#: Adam's second moments of rare rows converge in this many epochs. Shorter runs use a lower rate, to limit forgetting.
_MOMENT_CONVERGENCE_EPOCHS = 4
#: Each round captures its CUDA graphs again, which this many steps amortize.
_MIN_STEPS_FOR_REPLAY = 50
#: The learning rate factor of the warm-up round, in which Adam sees each new triple once.
_WARM_UP_FACTOR = 0.05
#: The learning rates of previously trained rows and of new rows, relative to that of a full run.
_OLD_LR_FACTOR, _NEW_LR_FACTOR = 0.09, 0.3


def fine_tune_model(model: GraphModel, old_graph: Graph, new: Tensor, num_removed: int, settings: dict) -> None:
    """Fine-tune a model in place.

    :param model: has the weights that were trained on ``old_graph``, and the updated graph.
    :param old_graph: the graph before the update.
    :param new: shape: (num_new, 3), the added triples, which are the last rows of the model's triples.
    :param num_removed: the number of removed triples.
    :param settings: the arguments of ``pipeline`` for a full run on the updated graph.
    """
    graph, factory, batch_size = model.graph, model.triples_factory, settings["training_kwargs"]["batch_size"]
    masks = zip(old_graph.trained_masks, graph.trained_masks, strict=True)
    is_new_entity, is_new_relation = (after & ~pad(before, (0, len(after) - len(before))) for before, after in masks)
    _initialize_relations(model, new[is_new_relation[new[:, 1]] & ~is_new_entity[new[:, ::2]].any(1)], is_new_relation)
    _initialize_entities(model, new, is_new_entity)

    fraction = _EPOCH_MULTIPLIER * (len(new) + num_removed) / len(graph.triples)
    epochs = min(max(fraction, _MIN_EPOCH_FRACTION), _MAX_EPOCH_FRACTION) * settings["training_kwargs"]["num_epochs"]
    old, num_rounds = graph.triples[: len(graph.triples) - len(new)], max(round(epochs) - 1, _MIN_ROUNDS)
    sample_size = min(max(round(epochs * len(graph.triples) / (num_rounds + 1)) - len(new), len(new), 1), len(old))
    lr_factor = _OLD_LR_FACTOR * min(max(epochs / _MOMENT_CONVERGENCE_EPOCHS, 0.1), 1) ** 2
    new_index, new_weight = graph.build_index(new).to(model.device), (sample_size + 1) / (len(old) + 1)

    options = {k: x for k, x in settings["training_loop_kwargs"].items() if not k.startswith(("max_", "smooth"))}
    options |= {"lr_decay": "none", "compile": False, "replay": 2 * sample_size >= _MIN_STEPS_FOR_REPLAY * batch_size}
    options["triple_weighter"] = lambda triples: torch.where(new_index.contains(triples), new_weight, 1)
    optimizer_kwargs = settings["optimizer_kwargs"]
    options["optimizer_kwargs"] = optimizer_kwargs | {"lr": optimizer_kwargs["lr"] * lr_factor * _WARM_UP_FACTOR}
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory, optimizer=settings["optimizer"], **options)
    callback, order = _RowLearningRates(model, new, _NEW_LR_FACTOR / lr_factor), torch.randperm(len(old))
    learning_rates: list[float] = []
    for i in range(num_rounds + 1):
        sample = old[order[torch.arange(i * sample_size, (i + 1) * sample_size) % max(len(old), 1)]]
        round_factory = clone_factory(factory, torch.cat([new, sample]))
        loop.train(round_factory, i + 1, batch_size, continue_training=True, use_tqdm=False, callbacks=callback)
        learning_rates = learning_rates or [group["lr"] / _WARM_UP_FACTOR for group in loop.optimizer.param_groups]
        for group, lr in zip(loop.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = lr * (1 - i / num_rounds)


def _has_embedding(model: GraphModel, directions: Tensor) -> Tensor:
    """Return whether each direction has its own relation embedding. shape: (num_directions,) -> the same."""
    return model.to_directions(model.to_relation_ids(directions)) == directions


@torch.no_grad()
def _initialize_relations(model: GraphModel, triples: Tensor, is_new: Tensor) -> None:
    """Copy to each new relation the old relation that best separates its triples from corrupted ones.

    :param triples: shape: (num_triples, 3), the triples of new relations between old entities.
    :param is_new: shape: (num_relations,).
    """
    old = (~is_new).repeat_interleave(2).nonzero().flatten()
    old, sides = old[_has_embedding(model, old)][:2000].to(model.device), torch.arange(2, device=model.device)
    if not (len(triples) and len(old)):
        return
    scorer = model.create_base_scorer()
    for relation in triples[:, 1].unique().tolist():
        heads, _, tails = triples[triples[:, 1] == relation][:32].to(model.device).unbind(1)
        queries = heads.repeat(len(old)), old.repeat_interleave(len(heads))
        corrupted = torch.randint_like(tails, model.num_entities)
        positive, negative = (scorer.score_answers(*queries, x.repeat(len(old))) for x in (tails, corrupted))
        best = old[(positive - negative).view(len(old), -1).sigmoid().mean(1).argmax()]
        for table in model.relation_representations.parameters():
            table[model.to_relation_ids(2 * relation + sides)] = table[model.to_relation_ids(best ^ sides)]


@torch.no_grad()
def _initialize_entities(model: GraphModel, triples: Tensor, is_new: Tensor) -> None:
    """Set each new entity to the mean of the images of its old neighbours under the connecting relations.

    :param triples: shape: (num_triples, 3), the new triples.
    :param is_new: shape: (num_entities,).
    """
    entities, directions, answers = to_bidirectional_queries(triples)
    if not (mask := is_new[answers] & ~is_new[entities] & _has_embedding(model, directions)).any():
        return
    table, queries = model.get_entity_vectors(), torch.stack([entities, model.to_relation_ids(directions)], 1)[mask]
    ids, rows, counts = answers[mask].to(model.device).unique(return_inverse=True, return_counts=True)
    sums = table.new_zeros(len(ids), table.shape[1])
    for hr_batch, batch_rows in zip(queries.to(model.device).split(4096), rows.split(4096), strict=True):
        encoding = model.encode_queries(hr_batch)
        # Undoes any normalization that the model applies to its heads.
        scale = table[hr_batch[:, 0]].norm(dim=1) / encoding.head.norm(dim=1).clamp_min(1e-12)
        sums.index_add_(0, batch_rows, encoding.image * scale[:, None])
    table[ids] = sums / counts[:, None]


class _RowLearningRates(TrainingCallback):
    """Scales each row's update by the fraction of its triples that are new. Adam would normalize a scaled gradient.

    :param new: shape: (num_new, 3), the new triples.
    :param max_factor: the factor of a row that has only new triples.
    """

    def __init__(self, model: GraphModel, new: Tensor, max_factor: float) -> None:
        super().__init__()
        self.tables = []
        for tables, columns in ((model.entity_representations, [0, 2]), (model.relation_representations, [1])):
            ids, counts = new[:, columns].unique(return_counts=True)
            factors = max_factor * counts / model.graph.triples[:, columns].flatten().bincount()[ids]
            mask = factors > 1
            if tables is model.relation_representations:
                directions, factors = torch.cat([2 * ids, 2 * ids + 1]), factors.repeat(2)
                ids, mask = model.to_relation_ids(directions), mask.repeat(2) & _has_embedding(model, directions)
            rows, factors = ids[mask].to(model.device), factors[mask, None].to(model.device)
            self.tables += [(x.detach(), rows, factors, x.detach()[rows]) for x in tables.parameters()]

    def pre_batch(self, **_: Any) -> None:
        """Extrapolate the previous step's update."""
        for table, rows, factors, previous in self.tables:
            table[rows] = previous.lerp_(table[rows], factors)
