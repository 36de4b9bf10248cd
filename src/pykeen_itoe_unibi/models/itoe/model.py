"""The ItôE model."""

import torch
from torch import Tensor

from ...geometry.manifolds import MANIFOLDS
from ..base import Analysis, GraphModel, expose_settings
from .branching import fit_branching
from .diffusion import diffusion_table
from .interaction import ItoEInteraction
from .preset import ItoEPreset


class ItoE(GraphModel):
    """ItôE: entities are points on a manifold, and a relation moves them by one step of an Itô process.

    :class:`ItoEInteraction` describes the arguments for the manifold, the drift and the diffusion.

    :param init_scale: the standard deviation of the entities' initial coordinates.
    :param novelty: the weight of the :class:`NoveltyBias` in predictions.
    :param evidence: whether a reranker is fitted on the validation triples, and orders the predictions.
    :param thorough_evidence: whether the reranker reads more paths and known answers, in several times the time.
    :param kwargs: the arguments of PyKEEN's ``ERModel``, such as ``triples_factory``, ``loss`` and ``regularizer``.

    ---
    name: ItôE
    citation:
        author: Nayyeri
        year: 2023
        link: https://aclanthology.org/2023.findings-acl.448
        github: ColdMist/ItoE
    """

    __module__ = "pykeen_itoe_unibi.public"  # the module name in pickles
    interaction: ItoEInteraction
    interaction_class, preset_class = ItoEInteraction, ItoEPreset
    search_factors = {**GraphModel.search_factors, "model_kwargs": {"curvature": 3.0}}
    synonyms = ("ItôE",)
    hpo_default = {
        "embedding_dim": {"type": int, "low": 16, "high": 64, "q": 16},
        "manifold": {"type": "categorical", "choices": list(MANIFOLDS)},
        "curvature": {"type": float, "low": 0.02, "high": 1.0, "log": True},
        "drift_width": {"type": int, "low": 3, "high": 6, "scale": "power_two"},
    }

    # `pykeen train` would turn an annotated `kwargs` into an option.
    @expose_settings(ItoEInteraction)
    def __init__(self, *, embedding_dim: int = 32, **kwargs) -> None:  # type: ignore[no-untyped-def]
        super().__init__(embedding_dim=embedding_dim, **kwargs)
        self.register_buffer("diffusion_is_fitted", torch.tensor(False))

    def describe_relation_tables(self, interaction: ItoEInteraction) -> list[tuple[list[int], float]]:
        stds = dict.fromkeys(("rotation", "drift_weight", "diffusion_weight"), self.settings["init_scale"])
        parts = interaction.relation_parts.items()
        return [([interaction.sizes[symbol] for symbol in shape], stds.get(name, 0)) for name, shape in parts]

    def post_parameter_update(self) -> None:
        super().post_parameter_update()
        if hasattr(self, "diffusion_is_fitted"):  # PyKEEN's constructor calls this method too
            self.diffusion_is_fitted.fill_(False)

    def fit_analysis(self) -> None:
        """Fit the diffusion network to the graph's branching, unless it is fitted. Scores do not change."""
        if self.interaction.fits_branching and not self.diffusion_is_fitted:
            fit_branching(self, self.interaction)
            self.diffusion_is_fitted.fill_(True)

    @torch.no_grad()
    def predict_diffusion(self, hr_batch: Tensor) -> Tensor:
        """Compute the width of each query's step: the root mean square length of its noise.

        :param hr_batch: the ids that ``predict_t`` takes, shape: (n, 2).
        :return: shape (n,).
        """
        self.eval().fit_analysis()
        heads, relation_ids = self._prepare_batch(hr_batch, index_relation=1).unbind(1)
        tables, indices = self.gather_relations(relation_ids)
        relations = self.interaction.prepare_relations(tables)
        std = self.interaction.compute_diffusion(self.get_entity_rows(heads), relations, indices)
        return std * (self.interaction.embedding_dim / relations["curvature"][indices]).sqrt()

    def get_export_terms(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        (coordinates, *biases), manifold = self.get_entity_rows(), self.interaction.manifold
        arrays = {"entities": manifold.to_point(coordinates), "head_biases": biases[0], "tail_biases": biases[1]}
        arrays["curvatures"] = self.interaction.prepare_relations(self.get_relation_rows())["curvature"]
        score = "head_bias + tail_bias - distance(moved head, tail)^2 / curvature"
        return arrays, {"geometry": manifold.description, "score": score}

    def analyze(self) -> Analysis:
        caption = "The width of a query's step against its number of known tails."
        return Analysis("Diffusion", "diffusion", diffusion_table(self, max_queries=20_000), caption)
