"""UniBi's interaction function."""

import torch
from docdata import parse_docdata
from torch import Tensor
from torch.nn.functional import pad

from ...geometry.rotations import apply_blocks, create_rotation_blocks, multiply_blocks
from ...scoring import Candidates, FactorizedInteraction, Queries, QueryEncoding, Tables
from ...utils import compute_inner_products, normalize, require_choice, require_positive, squared_norm

_BLOCK_SIZES = {"O2": 2, "O3": 4}


@parse_docdata
class UniBiInteraction(FactorizedInteraction):
    """The unit-ball bilinear interaction, ``γ·hᵀ R_h Ξ R_t t / (max|ξ| ‖h‖ ‖t‖)``.

    A relation has three vectors of the entities' dimension: the rotation R_h, the diagonal ξ and the rotation R_t.

    :param rotation: ``"O2"`` for 2x2 blocks from complex numbers, ``"O3"`` for 4x4 blocks from quaternions.
    :param gamma: the scale γ that turns a score in [-1, 1] into a logit.
    :param entity_constraint: whether entities have unit length.
    :param relation_constraint: whether each relation's largest singular value is 1.

    ---
    name: UniBi
    citation:
        author: Li
        year: 2023
        link: https://arxiv.org/abs/2309.13834
    """

    relation_shape = ("d", "d", "d")
    tolerates_bfloat16 = True

    def __init__(
        self,
        rotation: str = "O2",
        gamma: float = 20.0,
        entity_constraint: bool = True,
        relation_constraint: bool = True,
    ) -> None:
        super().__init__()
        self.rotation = str(rotation).upper().replace("(", "").replace(")", "")
        require_choice("rotation", self.rotation, _BLOCK_SIZES)
        require_positive("gamma", gamma)
        self.block_size, self.gamma = _BLOCK_SIZES[self.rotation], gamma
        self.entity_constraint, self.relation_constraint = entity_constraint, relation_constraint

    def check_dimension(self, dim: int) -> None:
        """Raise an error unless ``dim`` is a multiple of the block size."""
        if dim % self.block_size:
            raise ValueError(f"With {self.rotation}, embedding_dim must be a multiple of {self.block_size}, not {dim}.")

    def compute_diagonal(self, relations: Tables) -> Tensor:
        """Return the constrained ξ, whose absolute values are the singular values: shape (num_relations, dim)."""
        xi = relations[1]
        return xi / xi.abs().max(-1, keepdim=True).values.clamp_min(1e-12) if self.relation_constraint else xi

    def prepare_relations(self, relations: Tables) -> Tensor:
        """Return the blocks of R = R_h Ξ R_t: shape (num_relations, block_size, block_size, num_blocks)."""
        self.check_dimension(relations[1].shape[-1])
        diagonal = self.compute_diagonal(relations).unflatten(-1, (1, self.block_size, -1))
        scaled = create_rotation_blocks(relations[0], self.block_size) * diagonal
        return multiply_blocks(scaled, create_rotation_blocks(relations[2], self.block_size))

    def encode_candidates(self, entities: Tables) -> Candidates:
        return Candidates(normalize(entities[0]) if self.entity_constraint else entities[0])

    def encode_queries(
        self, heads: Tables, relations: Tensor, indices: Tensor, encoded_heads: Candidates | None = None
    ) -> QueryEncoding:
        head = (encoded_heads or self.encode_candidates(heads)).vectors
        image = apply_blocks(head, relations, indices)
        return QueryEncoding(head, image, Queries(self.gamma * image))

    def get_tail_factor(self, entities: Tables, encoded: Candidates) -> Tensor:
        return encoded.vectors

    def compute_preimage(self, tails: Tensor, relations: Tensor, indices: Tensor) -> Tensor:
        return apply_blocks(tails, relations.transpose(1, 2), indices)

    def score_heads(self, heads: Tables, relations: Tensor, indices: Tensor, tails: Tables) -> Tensor:
        return self.score_entities(self.encode_queries(tails, relations.transpose(1, 2), indices).queries, heads)

    def score_entities(self, queries: Queries, entities: Tables) -> Tensor:
        if not self.entity_constraint or len(queries.vectors) >= entities[0].shape[1]:
            return super().score_entities(queries, entities)
        # With few queries, normalizing the scores is less work than normalizing the entities.
        inverse_norms = squared_norm(entities[0]).clamp_min(1e-24).rsqrt()
        return self.check_scores(compute_inner_products(queries.vectors, entities[0]) * inverse_norms)

    def score_relations(
        self, heads: Tables, relations: Tensor, count: int, tails: Candidates, rows: Tensor | None = None
    ) -> Tensor:
        # The score is linear in R, so this too is one matrix product.
        head, tail, size = self.encode_candidates(heads).vectors, tails.vectors, self.block_size
        head = head if rows is None else head.index_select(0, rows)
        if torch.is_autocast_enabled(head.device.type):  # each new number of rows would compile a bfloat16 kernel
            head, tail = (pad(x.bfloat16(), (0, 0, 0, -len(x) % 128)) for x in (head, tail))
        outer = multiply_blocks(head.unflatten(1, (size, 1, -1)), tail.unflatten(1, (1, size, -1)))
        scores = compute_inner_products(outer.flatten(1), self.gamma * relations.flatten(1))
        return self.check_scores(scores[: len(tails.vectors)])
