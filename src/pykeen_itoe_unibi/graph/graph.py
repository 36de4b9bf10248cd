"""An immutable knowledge graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pykeen.triples import CoreTriplesFactory, KGInfo, TriplesFactory
from torch import Tensor

from .index import TripleIndex
from .vocabulary import UnknownLabelError, Vocabulary

ROLES = ("head", "relation", "tail")


def create_empty_triples() -> Tensor:
    """Return a tensor of shape (0, 3)."""
    return torch.empty(0, 3, dtype=torch.long)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Vocabularies and triples, with lazily built indices. The ``with_*`` methods return modified copies."""

    entities: Vocabulary
    relations: Vocabulary
    #: The training triples as ids, shape: (num_triples, 3).
    triples: Tensor
    #: True triples that are not trained on, such as validation and test triples, shape: (num_held_out, 3).
    held_out: Tensor = field(default_factory=create_empty_triples)

    @classmethod
    def from_factory(cls, factory: KGInfo | Graph) -> Graph:
        """Wrap the triples and labels of a triples factory without copying them. A graph is returned as it is."""
        if isinstance(factory, Graph):
            return factory
        entities = Vocabulary("entity", factory.num_entities, getattr(factory, "entity_to_id", None))
        relations = Vocabulary("relation", factory.real_num_relations, getattr(factory, "relation_to_id", None))
        return cls(entities, relations, getattr(factory, "mapped_triples", create_empty_triples()))

    def create_factory(self, inverse: bool = False) -> TriplesFactory:
        """Return the training triples as a PyKEEN triples factory, with inverse triples if ``inverse``."""
        factory = TriplesFactory(self.triples, self.entities.label_to_id, self.relations.label_to_id, inverse)
        factory.mapped_triples = self.triples  # the same tensor, by which the training loop recognizes this graph
        return factory

    @property
    def vocabularies(self) -> tuple[Vocabulary, Vocabulary, Vocabulary]:
        """The vocabulary of each column of a triple."""
        return self.entities, self.relations, self.entities

    def build_index(self, *parts: Tensor) -> TripleIndex:
        """Index tensors of triples, each of shape (n, 3)."""
        return TripleIndex.build(parts, len(self.entities), len(self.relations))

    @cached_property
    def index(self) -> TripleIndex:
        """The index of the training triples."""
        return self.build_index(self.triples)

    @cached_property
    def known_index(self) -> TripleIndex:
        """The index of the training and held-out triples."""
        return self.build_index(self.triples, self.held_out) if len(self.held_out) else self.index

    @cached_property
    def held_out_index(self) -> TripleIndex:
        """The index of the held-out triples."""
        return self.build_index(self.held_out)

    @cached_property
    def multi_answer_rates(self) -> Tensor:
        """For each direction, the smoothed fraction of queries with several answers: shape (num_directions,)."""
        _, directions, counts = self.index.list_queries()
        totals, multiples = (directions[counts > n].bincount(minlength=self.index.num_directions) for n in (0, 1))
        return (multiples + 0.5) / (totals + 1)

    @cached_property
    def trained_masks(self) -> tuple[Tensor, Tensor]:
        """Whether each entity and each relation has a training triple: shapes (num_entities,) and (num_relations,).

        All count as trained in a graph without triples.
        """
        h, r, t = self.triples.unbind(1)
        entities, relations = (torch.full((len(x),), not len(h)) for x in (self.entities, self.relations))
        entities[h] = entities[t] = relations[r] = True
        return entities, relations

    def is_trained(self, triples: Tensor) -> Tensor:
        """Whether head, relation and tail all occur in training triples: (n, 3) -> (n,)."""
        entities, relations = self.trained_masks
        return entities[triples[:, 0]] & relations[triples[:, 1]] & entities[triples[:, 2]]

    def with_held_out(self, *parts: Tensor) -> Self:
        """Return the graph with further held-out triples, each part of shape (n, 3)."""
        graph = replace(self, held_out=torch.cat([self.held_out, *(part.cpu() for part in parts)]).unique(dim=0))
        vars(graph).update({name: x for name, x in vars(self).items() if name in ("index", "trained_masks")})
        return graph

    def with_triples(self, added: Any = (), removed: Any = ()) -> Self:
        """Return the graph with labelled training triples appended and others removed. New labels get the next ids."""
        rows = to_label_array(added)
        entities, relations = self.entities.with_labels(rows[:, 0::2].ravel()), self.relations.with_labels(rows[:, 1])
        graph = replace(self, entities=entities, relations=relations)
        added, removed = graph.encode_triples(rows).unique(dim=0), graph.build_index(graph.encode_triples(removed))
        triples = torch.cat([self.triples, added[~graph.index.contains(added)]])
        held_out = self.held_out[~graph.build_index(added).contains(self.held_out)]
        triples, held_out = (part[~removed.contains(part)] for part in (triples, held_out))
        return replace(graph, triples=triples, held_out=held_out)

    def encode_triples(self, triples: Any, allow_unknown: bool = False) -> Tensor:
        """Convert labelled triples, a triples factory or a tensor of ids to ids of shape (n, 3).

        :param allow_unknown: whether an unknown label gets the id -1, in place of raising an error.
        """
        if isinstance(triples, Tensor):
            return triples.cpu()
        if isinstance(triples, CoreTriplesFactory) and not isinstance(triples, TriplesFactory):
            return triples.mapped_triples
        columns = zip(self.vocabularies, to_label_array(triples).T, strict=True)
        return torch.stack([torch.from_numpy(v.find_ids(x)) if allow_unknown else v.encode(x) for v, x in columns], 1)

    def encode_trained(self, kind: str, labels: Iterable[Any]) -> Tensor:
        """Return ids of shape (n,) for ``"entity"`` or ``"relation"`` labels, which must occur in training triples."""
        vocabulary, is_trained = self.vocabularies[kind == "relation"], self.trained_masks[kind == "relation"]
        ids = vocabulary.encode(labels)
        if untrained := ids[~is_trained[ids]].tolist():
            raise UnknownLabelError(vocabulary.describe_untrained(vocabulary.labels[untrained[0]]))
        return ids

    def is_inverse_label(self, label: Any) -> bool:
        """Whether a label is ``^relation``. A relation's own label may also start with ``^``."""
        return str(label).startswith("^") and bool(self.relations.find_ids([label])[0] < 0)

    def encode_directions(self, labels: Iterable[Any]) -> Tensor:
        """Return the direction of each relation label, which is inverse for ``^relation``: shape (n,)."""
        parsed = [(str(label), self.is_inverse_label(label)) for label in labels]
        relations = self.encode_trained("relation", [label[is_inverse:] for label, is_inverse in parsed])
        return 2 * relations + torch.tensor([is_inverse for _, is_inverse in parsed])

    def decode_triples(self, triples: Tensor) -> np.ndarray:
        """Convert ids to labels: (n, 3) -> (n, 3)."""
        return np.stack([x.labels[ids] for x, ids in zip(self.vocabularies, triples.cpu().numpy().T, strict=True)], 1)


def to_label_array(triples: Iterable[Any] | TriplesFactory) -> np.ndarray:
    """Convert labelled triples to an object array of shape (n, 3)."""
    if isinstance(triples, TriplesFactory):
        return Graph.from_factory(triples).decode_triples(triples.mapped_triples)
    if isinstance(triples, pd.DataFrame) and set(ROLES) <= set(triples.columns):
        triples = triples[list(ROLES)]
    array = np.asarray(triples, dtype=object)
    if array.size and (array.ndim != 2 or array.shape[1] != 3):
        raise ValueError(f"Triples are rows of head, relation and tail, but these have the shape {array.shape}.")
    return array.reshape(-1, 3)
