"""ItôE's interaction function."""

import torch
from docdata import parse_docdata
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...geometry.manifolds import MANIFOLDS
from ...geometry.rotations import create_rotation_blocks, to_dense
from ...scoring import Candidates, FactorizedInteraction, Queries, QueryEncoding, Tables
from ...utils import dot, grouped_matmul, require_choice, require_count, require_positive

#: Prepared relation parameters by name, each of shape (num_relations, ...).
type Relations = dict[str, Tensor]
#: A learned curvature stays within a factor e^8 of its initial value, so that scores stay finite.
_MAX_LOG_CURVATURE = 8.0


def _create_hidden_layers(input_dim: int, width: int, depth: int) -> nn.Sequential:
    sizes = [input_dim] + [width] * (depth - 1)
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(size, width), nn.ReLU())))


@parse_docdata
class ItoEInteraction(FactorizedInteraction):
    """One Euler-Maruyama step on a manifold, x' = exp_x(a_r(x) + b_r(x) ΔB), scored as -d(x', t)² plus two biases.

    An entity has coordinates, a head bias and a tail bias. The drift a and the diffusion b are separate networks. Their
    hidden layers are shared, and their output layers are relation representations, named in ``relation_parts``.

    :param embedding_dim: the manifold's dimension.
    :param manifold: ``"euclidean"``, ``"sphere"``, ``"poincare"`` or ``"hyperboloid"``.
    :param curvature: its absolute value, or the initial value of a learned one. In flat space it scales distances.
    :param learn_curvature: whether each relation learns its own.
    :param linear_drift: each relation's linear map beside the network: ``"none"`` as in the paper, ``"rotation"`` for
        a rotation and a scaling, or ``"matrix"`` for a full matrix in addition.
    :param drift_width: with ``drift_depth``, the size of the drift's hidden layers.
    :param diffusion: ``"noise"`` is sampled in every training step, as in the paper. ``"branching"`` is fitted after
        the drift, to each query's number of tails. ``"both"`` trains with noise, and then fits again.
    :param diffusion_width: with ``diffusion_depth``, the size of the diffusion's hidden layers.

    ---
    name: ItôE
    citation:
        author: Nayyeri
        year: 2023
        link: https://aclanthology.org/2023.findings-acl.448
        github: ColdMist/ItoE
    """

    synonyms = ("ItôE",)
    entity_shape = ("d", "", "")

    def __init__(
        self,
        embedding_dim: int = 32,
        manifold: str = "hyperboloid",
        curvature: float = 0.05,
        learn_curvature: bool = False,
        linear_drift: str = "rotation",
        drift_width: int = 32,
        drift_depth: int = 1,
        diffusion: str = "branching",
        diffusion_width: int = 32,
        diffusion_depth: int = 1,
    ) -> None:
        super().__init__()
        require_choice("manifold", manifold, MANIFOLDS)
        require_choice("linear_drift", linear_drift, ("none", "rotation", "matrix"))
        require_choice("diffusion", diffusion, ("branching", "noise", "both"))
        require_positive("curvature", curvature)
        require_count("embedding_dim", embedding_dim)
        require_count("drift_width", drift_width)
        require_count("drift_depth", drift_depth)
        require_count("diffusion_width", diffusion_width)
        require_count("diffusion_depth", diffusion_depth)
        if linear_drift != "none" and embedding_dim % 2:
            raise ValueError(f"linear_drift={linear_drift!r} needs an even embedding_dim, not {embedding_dim}.")
        self.embedding_dim, self.curvature, self.manifold = embedding_dim, curvature, MANIFOLDS[manifold]
        self.link, self.has_linear_drift = self.manifold.link, linear_drift != "none"
        self.trains_with_noise, self.fits_branching = diffusion != "branching", diffusion != "noise"
        self.drift_layers = _create_hidden_layers(embedding_dim, drift_width, drift_depth)
        self.diffusion_layers = _create_hidden_layers(embedding_dim + 2, diffusion_width, diffusion_depth)

        # A width that equals the dimension shares its symbol, so that `dimensions=32` is all that PyKEEN needs.
        w = "d" if drift_width == embedding_dim else "w"
        v = "d" if diffusion_width == embedding_dim else "v"
        self.sizes = {"d": embedding_dim, w: drift_width, v: diffusion_width}
        self.relation_parts = {"drift_bias": "d", "drift_weight": w + "d", "diffusion_bias": "", "diffusion_weight": v}
        if self.has_linear_drift:
            self.relation_parts |= {"rotation": "d", "scaling": "d"}
        if linear_drift == "matrix":
            self.relation_parts["matrix"] = "dd"
        if learn_curvature:
            self.relation_parts["log_curvature"] = ""
        self.relation_shape = tuple(self.relation_parts.values())

    @property
    def dimensions(self) -> set[str]:
        return set(self.sizes)

    @property
    def product_sign(self) -> int:
        return self.manifold.sign or -1

    def prepare_relations(self, relations: Tables) -> Relations:
        parts = dict(zip(self.relation_parts, relations, strict=True))
        if (bias := parts["drift_bias"]).shape[-1] != self.embedding_dim:
            raise ValueError(
                f"The representations have dimension {bias.shape[-1]}, but the ItôE interaction has "
                f"embedding_dim={self.embedding_dim}; pass the same in interaction_kwargs."
            )
        # One matrix for each relation maps the concatenated hidden units and coordinates to the drift's output.
        parts["output"] = parts["drift_weight"]
        if self.has_linear_drift:
            scaling = (1 + parts["scaling"]).unflatten(-1, (1, 2, -1))
            linear = to_dense(create_rotation_blocks(parts["rotation"], 2) * scaling)
            linear = linear + parts["matrix"] / self.embedding_dim**0.5 if "matrix" in parts else linear
            parts["output"] = torch.cat([parts["output"], linear], dim=1)
        parts["curvature"] = bias.new_full((len(bias),), self.curvature)
        if "log_curvature" in parts:
            parts["curvature"] *= parts["log_curvature"].clamp(-_MAX_LOG_CURVATURE, _MAX_LOG_CURVATURE).exp()
        return parts

    def _apply_drift_network(self, x: Tensor, relations: Relations, indices: Tensor) -> Tensor:
        """Return the drift's end point if it has a linear part, else its tangent vector: (n, dim), (n,) -> (n, dim)."""
        hidden = self.drift_layers(x)
        hidden = hidden / hidden.shape[-1] ** 0.5
        inputs = torch.cat([hidden, x], dim=-1) if self.has_linear_drift else hidden
        return grouped_matmul(inputs, relations["output"], indices) + relations["drift_bias"].index_select(0, indices)

    def compute_diffusion(self, entities: Tables, relations: Relations, indices: Tensor) -> Tensor:
        """Return b_r(x), the noise's standard deviation along each axis at unit curvature: shape (n,)."""
        x, *biases = entities
        hidden = self.diffusion_layers(torch.cat([x, torch.stack(biases, dim=-1)], dim=-1))
        names = "diffusion_weight", "diffusion_bias", "curvature"
        weight, bias, curvature = (relations[name].index_select(0, indices) for name in names)
        return softplus(dot(hidden, weight) + bias) * (curvature / self.embedding_dim).sqrt()

    def take_step(self, entities: Tables, relations: Relations, indices: Tensor, noise: Tensor) -> Tensor:
        """Return the end of the stochastic step, for standard normal ``noise``. Both have shape (n, dim)."""
        x, diffusion = entities[0], self.compute_diffusion(entities, relations, indices).unsqueeze(-1) * noise
        output = self._apply_drift_network(x, relations, indices)
        return self.manifold.exp(x, (self.manifold.log(x, output) if self.has_linear_drift else output) + diffusion)

    def encode_queries(
        self, heads: Tables, relations: Relations, indices: Tensor, encoded_heads: Candidates | None = None
    ) -> QueryEncoding:
        x, head_bias, _ = heads
        if self.training and self.trains_with_noise:
            image = self.take_step(heads, relations, indices, torch.randn_like(x))
        else:
            output = self._apply_drift_network(x, relations, indices)
            image = output if self.has_linear_drift else self.manifold.exp(x, output)  # exp_x(log_x(m)) is m
        return QueryEncoding(x, image, self.encode_points(image, relations, indices, head_bias))

    def encode_for_relation(self, heads: Tables, relations: Relations, index: Tensor) -> Queries:
        relation = {name: table[index].unsqueeze(0) for name, table in relations.items()}
        return super().encode_for_relation(heads, relation, torch.zeros_like(index))

    def encode_points(self, x: Tensor, relations: Relations, indices: Tensor, bias: Tensor) -> Queries:
        """Return queries that score entities by their distance from ``x``, of shape (n, dim), plus ``bias`` (n,)."""
        return Queries(self.manifold.to_query_vector(x), bias, (-1 / relations["curvature"]).index_select(0, indices))

    def encode_candidates(self, entities: Tables) -> Candidates:
        y, _, tail_bias = entities
        return Candidates(self.manifold.to_candidate_vector(y), tail_bias)
