"""UniBi's hyperparameters for a graph of any size."""

from typing import Any

from ..presets import Preset


class UniBiPreset(Preset):
    large_graph_values = {
        ("model_kwargs", "gamma"): 80,
        ("regularizer_kwargs", "weight"): 0.8,
        ("optimizer_kwargs", "lr"): 0.01,
        ("training_loop_kwargs", "relation_lr_factor"): 1,
    }

    @staticmethod
    def count_relation_parameters(dim: int) -> int:
        return 3 * dim

    def _get_dim(self, max_parameters: int) -> int:
        return min(max(max_parameters // self.num_entities // 32 * 32, 128), 500)

    def create_settings(self) -> dict[str, Any]:
        by_density, by_size = self.interpolate_density, self.interpolate_size
        # Relation prediction helps with many relations, until it costs more than the rest of a step.
        predicts_relations = min(100, self.num_entities / 10) <= self.num_relations <= 1000
        # With few triples per entity, smoothing over the graph finds much that training would take long to.
        is_sparse = self.num_entities >= 10_000 and self.num_triples <= 3 * self.num_entities
        terms = {"head": 0, "tail": 0, "image": by_density(2, 1), "preimage": by_density(0, 1)}
        batch_size = round(by_density(4000, 2000))
        return {
            "model_kwargs": {"embedding_dim": self._get_dim(2**28), "gamma": by_density(17, 30)},
            "regularizer_kwargs": {"weight": by_size(0.9, by_density(2.9, 2.7)), **terms},
            **self.get_optimizer(by_density(0.01, by_size(0.005, 0.003)), by_density(0.8, 0.5)),
            "training_loop_kwargs": {
                "num_candidates": self.get_sample_size(2000),
                "tails_per_query": 4,
                "self_margin": by_size(4, by_density(1.5, 0)),
                "frequency_weighting": by_density(0.9, 0),
                "relation_prediction": by_size(1, 2) if predicts_relations else 0,
                "relation_lr_factor": by_density(0.4, 1),
                **({"smooth_start": 2} if is_sparse else {}),
            },
            "training_kwargs": self.get_schedule(by_density(3.2e6, 3.8e6), by_size(20, 64), batch_size),
        }

    def adapt_to_large_graph(self, settings: dict[str, Any], strength: float = 1.0) -> None:
        super().adapt_to_large_graph(settings, strength)
        settings["model_kwargs"]["embedding_dim"] = self._get_dim(2**25)
