"""The base class of a model's hyperparameters as a function of the graph's statistics."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from ..graph import GraphStatistics
from ..utils import distributed

#: The settings for large graphs start to apply above the first number of entities, and apply fully from the second.
MAX_MEDIUM_ENTITIES, _MIN_LARGE_ENTITIES = 50_000, 200_000
#: The value of ``near_candidates`` at ten times the second number.
_MAX_NEAR_CANDIDATES = 4


def _round(value: float) -> float:
    """Round to three significant digits."""
    return float(f"{value:.3g}")


def _interpolate(x: float, low: tuple[float, float], high: tuple[float, float]) -> float:
    """Interpolate linearly in log x between two points (x, y), and clamp outside them."""
    fraction = min(max(math.log(x / low[0]) / math.log(high[0] / low[0]), 0), 1)
    return _round(low[1] + fraction * (high[1] - low[1]))


class Preset:
    """Chooses the arguments of ``pipeline`` for a graph. A model subclasses it to replace the generic defaults."""

    #: The values for a large graph, by argument group and key. Its sample holds few hard negatives, so the softmax
    #: needs a low temperature to separate them.
    large_graph_values: ClassVar[Mapping[tuple[str, str], float]] = {}

    def __init__(self, statistics: GraphStatistics) -> None:
        self.num_entities, self.num_relations, self.num_triples, self.evenness = statistics
        #: Weight decay updates every row in every step, which is too slow for a large table.
        self.allows_weight_decay = self.num_entities <= 100_000 and self.num_relations <= 1000

    @staticmethod
    def count_relation_parameters(dim: int) -> int:
        """Return an upper bound on the parameters of one relation, for the memory check."""
        return dim

    def create_settings(self) -> dict[str, Any]:
        """Return the model's part of the arguments, for a graph of small or medium size."""
        return {
            "model_kwargs": {"embedding_dim": 128},
            "regularizer_kwargs": {"weight": 0.01},
            **self.get_optimizer(0.01, 0.1),
            "training_loop_kwargs": {"num_candidates": self.get_sample_size(2000)},
            "training_kwargs": self.get_schedule(4e6, 50, 2000),
        }

    def interpolate_density(self, sparse: float, dense: float) -> float:
        """Interpolate from the value for about 2 triples per entity, as in a taxonomy, to that for 16."""
        return _interpolate(self.num_triples / self.num_entities, (2.2, sparse), (16, dense))

    def interpolate_size(self, small: float, large: float) -> float:
        """Interpolate from the value for 2,500 entities to that for 14,000."""
        return _interpolate(self.num_entities, (2500, small), (14_000, large))

    def interpolate_evenness(self, with_hubs: float, even: float) -> float:
        """Interpolate from the value for a graph whose hubs have most edges to that for one without hubs."""
        return _interpolate(self.evenness, (0.3, with_hubs), (0.65, even))

    def get_sample_size(self, size: int) -> int | None:
        """Return ``size`` as the number of sampled candidates, or None for all if it is most of the entities."""
        return size if self.num_entities > 1.5 * size else None

    def get_schedule(self, num_examples: float, max_epochs: float, batch_size: int) -> dict[str, int]:
        """Return epochs that visit ``num_examples`` triples. A small graph gets smaller batches and more epochs."""
        while batch_size > 500 and 2 * self.num_triples < 40 * batch_size:
            batch_size //= 2
        min_epochs = min(max(800 / math.ceil(2 * self.num_triples / batch_size), 3), 200)
        num_epochs = round(max(min(num_examples / self.num_triples, max_epochs), min_epochs))
        return {"num_epochs": num_epochs, "batch_size": batch_size}

    def get_optimizer(self, lr: float, weight_decay: float) -> dict[str, Any]:
        if self.allows_weight_decay:
            return {"optimizer": "AdamW", "optimizer_kwargs": {"lr": lr, "weight_decay": weight_decay}}
        return {"optimizer": "Adam", "optimizer_kwargs": {"lr": lr}}

    def adapt_to_large_graph(self, settings: dict[str, Any], strength: float = 1.0) -> None:
        """Change ``settings`` in place. ``strength`` scales the move towards :attr:`large_graph_values`."""
        loop, training = settings["training_loop_kwargs"], settings["training_kwargs"]
        size = min(math.log(self.num_entities / MAX_MEDIUM_ENTITIES, _MIN_LARGE_ENTITIES / MAX_MEDIUM_ENTITIES), 1)
        # With few triples per entity, a low temperature would overfit.
        fraction = size * min(self.interpolate_density(0, 1.5), 1) * strength
        for (group, name), value in self.large_graph_values.items():
            settings[group][name] = _round(settings[group].get(name, 1) ** (1 - fraction) * value**fraction)
        loop |= {"num_candidates": 1024, "smooth_start": 0.6, "smoothing": True}
        # The larger the graph, the more rarely a uniform sample holds a candidate from the answer's neighborhood.
        if (num_near := round(_MAX_NEAR_CANDIDATES * min(math.log10(self.num_entities / _MIN_LARGE_ENTITIES), 1))) > 0:
            loop["near_candidates"] = num_near
        # What an entity learns depends on how often it is visited, not on the number of other entities.
        training["num_epochs"] = max(training["num_epochs"], round(self.interpolate_density(16, 6)))
        training["batch_size"], settings["stopper_kwargs"]["frequency"] = 2000, max(training["num_epochs"] // 3, 1)

    def adapt_to_workers(self, settings: dict[str, Any]) -> None:
        """Change ``settings`` in place for a distributed job, as far as an epoch keeps 40 steps.

        Each worker gets a full batch, which amortizes the communication, and two if sparse rows are exchanged, which
        takes two messages per step.
        """
        is_sparse = self.num_entities > MAX_MEDIUM_ENTITIES and not self.allows_weight_decay
        world_size, training = distributed.get_planned_world_size(), settings["training_kwargs"]
        factor = min(world_size * (1 + is_sparse), 2 * self.num_triples // (40 * training["batch_size"]))
        if min(world_size, factor) > 1:
            training["batch_size"] *= factor
            optimizer = settings["optimizer_kwargs"]
            optimizer["lr"] = _round(optimizer["lr"] * min(factor, world_size, 4) ** 0.5)
            if is_sparse:  # otherwise a large step would exchange the whole table
                settings["training_loop_kwargs"]["row_updates"] = True
