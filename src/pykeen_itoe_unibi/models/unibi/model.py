"""The UniBi model."""

import torch
from torch import Tensor

from ...graph import relation_shapes
from ..base import Analysis, GraphModel, expose_settings
from .interaction import UniBiInteraction
from .preset import UniBiPreset


def imbalance(singular_values: Tensor) -> Tensor:
    """Compute Δ = Σ (σᵢ/σmax - 1)², which is 0 for a multiple of an orthogonal matrix.

    :param singular_values: shape (..., dim).
    :return: shape (...).
    """
    return (singular_values / singular_values.amax(-1, keepdim=True) - 1).square().sum(-1)


class UniBi(GraphModel):
    """UniBi: a bilinear model whose entities have length 1 and whose relations have a largest singular value of 1.

    :class:`UniBiInteraction` describes ``rotation``, ``gamma`` and the constraints.

    :param embedding_dim: a multiple of the rotation's block size.
    :param init_scale: the standard deviation of the initial entities and ξ.
    :param novelty: the weight of the :class:`NoveltyBias` in predictions.
    :param evidence: whether a reranker is fitted on the validation triples, and orders the predictions.
    :param thorough_evidence: whether the reranker reads more paths and known answers, in several times the time.
    :param kwargs: the arguments of PyKEEN's ``ERModel``, such as ``triples_factory``, ``loss`` and ``regularizer``.

    ---
    name: UniBi
    citation:
        author: Li
        year: 2023
        link: https://arxiv.org/abs/2309.13834
    """

    __module__ = "pykeen_itoe_unibi.public"  # the module name in pickles
    interaction: UniBiInteraction
    interaction_class, preset_class = UniBiInteraction, UniBiPreset
    search_factors = {**GraphModel.search_factors, "model_kwargs": {"gamma": 1.6}}
    hpo_default = {
        "embedding_dim": {"type": int, "low": 64, "high": 512, "q": 64},
        "rotation": {"type": "categorical", "choices": ["O2", "O3"]},
        "gamma": {"type": float, "low": 5.0, "high": 40.0, "log": True},
    }

    # `pykeen train` would turn an annotated `kwargs` into an option.
    @expose_settings(UniBiInteraction)
    def __init__(self, *, embedding_dim: int = 500, **kwargs) -> None:  # type: ignore[no-untyped-def]
        super().__init__(embedding_dim=embedding_dim, **kwargs)

    def describe_relation_tables(self, interaction: UniBiInteraction) -> list[tuple[list[int], float]]:
        interaction.check_dimension(dim := self.settings["embedding_dim"])
        return [([dim], std) for std in (1.0, self.settings["init_scale"], 1.0)]

    def get_export_terms(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        blocks = self.interaction.prepare_relations(self.get_relation_rows())
        geometry = "points of the unit sphere" if self.interaction.entity_constraint else "points of Euclidean space"
        score = "gamma * sum over i, j, b of head[i*n + b] * relation_blocks[r, i, j, b] * tail[j*n + b]"
        arrays = {"entities": self.encode_candidates().vectors, "relation_blocks": blocks}
        return arrays, {"geometry": geometry, "score": score}

    @torch.no_grad()
    def analyze(self) -> Analysis:
        ids = self.to_relation_ids(2 * torch.arange(self.num_real_relations, device=self.device))
        values = self.interaction.compute_diagonal(self.get_relation_rows(ids)).abs().sort(descending=True).values.cpu()
        spectra = {"imbalance": imbalance(values).numpy(), "singular_values": list(values.numpy())}
        caption = "Each relation's singular values, and their imbalance against its complexity."
        return Analysis("Relations", "complexity", relation_shapes(self.graph).assign(**spectra), caption)
