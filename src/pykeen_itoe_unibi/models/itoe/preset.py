"""ItôE's hyperparameters for a graph of any size."""

import math
from typing import Any

from ..presets import MAX_MEDIUM_ENTITIES, Preset


class ItoEPreset(Preset):
    large_graph_values = {
        ("model_kwargs", "curvature"): 0.015,
        ("regularizer_kwargs", "weight"): 0.02,
        ("optimizer_kwargs", "lr"): 0.007,
        ("training_loop_kwargs", "relation_lr_factor"): 2,
        ("training_loop_kwargs", "network_lr_factor"): 0.15,
        ("training_loop_kwargs", "negative_weight"): 1,
    }

    @staticmethod
    def count_relation_parameters(dim: int) -> int:
        return dim * (2 * dim + 32)

    def create_settings(self) -> dict[str, Any]:
        model = (settings := self.create_hyperbolic_settings())["model_kwargs"]
        if self.num_entities <= MAX_MEDIUM_ENTITIES:  # sampling noise makes a step slower
            model["diffusion"] = "both"
        # Each step builds a square matrix for every relation, so their number limits the dimension.
        dim = int(min(256, self.num_entities / 6, math.sqrt(2.8e6 / self.num_relations))) // 32 * 32
        # A small, dense graph can afford many dimensions, which work best on the sphere. A sparser one overfits.
        if self.num_triples >= 15 * self.num_entities and self.num_entities <= 10_000 and dim >= 128:
            model.update(embedding_dim=dim, manifold="sphere", curvature=0.13, linear_drift="rotation")
            settings["optimizer_kwargs"].update(lr=0.007, weight_decay=0.5)
            settings["training_loop_kwargs"]["tails_per_query"] = 4
            settings["training_kwargs"] = self.get_schedule(2.5e6, 12, 1000)
        return settings

    def create_hyperbolic_settings(self) -> dict[str, Any]:
        """Return the settings for dimension 32."""
        by_density = self.interpolate_density
        drift = "matrix" if by_density(0, 1) > 0.5 and self.num_relations <= 1000 else "rotation"
        model = {"embedding_dim": 32, "manifold": "hyperboloid", "curvature": by_density(0.55, 0.6)}
        weight = by_density(0.025, 0.04) if self.allows_weight_decay else 0.08
        return {
            "model_kwargs": model | {"linear_drift": drift},
            "regularizer_kwargs": {"weight": weight, "head": 0, "tail": 1, "image": 1, "preimage": 0},
            **self.get_optimizer(by_density(0.05, 0.02), by_density(0.12, 0.1)),
            "training_loop_kwargs": {
                "num_candidates": self.get_sample_size(round(by_density(256, 512))),
                "degree_share": by_density(0, 0.5),
                "negative_weight": 2,
                "tails_per_query": round(by_density(8, 2)),
                "self_margin": self.interpolate_size(3, by_density(3, 0)),
                "frequency_weighting": by_density(0.5, 0),
                "network_lr_factor": by_density(0.02, 0.25),
            },
            "training_kwargs": self.get_schedule(19e6, self.interpolate_size(50, 200), 4000),
        }

    def adapt_to_large_graph(self, settings: dict[str, Any], strength: float = 1.0) -> None:
        # The low temperature comes from a nearly flat manifold, while hubs need the curvature.
        super().adapt_to_large_graph(settings, strength * self.interpolate_evenness(0, 1))
        settings["model_kwargs"] |= {"embedding_dim": 64, "linear_drift": "rotation"}
