"""The mapping between labels and ids, and display names for labels."""

import difflib
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

#: Labels that are compared by edit similarity for a suggestion. Larger vocabularies are prefiltered by bigrams.
_MAX_COMPARED_LABELS = 2000


def normalize_label(label: str) -> str:
    """Remove surrounding whitespace and byte-order marks, and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", label.replace("\ufeff", "").strip())


class UnknownLabelError(ValueError):
    """A label is not in the vocabulary, or has no training triple."""


class Vocabulary:
    """The labels of the entities or of the relations. Without ``label_to_id``, each id is its own label."""

    def __init__(self, kind: str, size: int, label_to_id: Mapping[Any, int] | None = None) -> None:
        """:param kind: ``"entity"`` or ``"relation"``, for error messages."""
        self.kind, self._size, self._mapping = kind, size, label_to_id or {}

    @classmethod
    def from_labels(cls, kind: str, labels: Sequence[str]) -> Self:
        return cls(kind, len(labels), dict(zip(labels, range(len(labels)), strict=True)))

    @classmethod
    def from_tensor(cls, kind: str, data: Tensor) -> Self:
        """Decode the result of :meth:`to_tensor`."""
        return cls.from_labels(kind, json.loads(data.cpu().numpy().tobytes()))

    def to_tensor(self) -> Tensor:
        """Return the labels as JSON bytes, of shape (num_bytes,): a safetensors header is limited to 100 MB."""
        return torch.frombuffer(bytearray(json.dumps(self.labels.tolist()).encode()), dtype=torch.uint8)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each id, shape: (size,)."""
        labels = np.empty(len(self), dtype=object)
        if len(self._mapping) < len(self):
            labels[:] = list(map(str, range(len(self))))
        labels[list(self._mapping.values())] = list(map(str, self._mapping))
        return labels

    @cached_property
    def label_to_id(self) -> Mapping[str, int]:
        if len(self._mapping) == len(self) and all(type(label) is str for label in self._mapping):
            return self._mapping
        return dict(zip(self.labels, range(len(self)), strict=True))

    @cached_property
    def _normalized_ids(self) -> dict[str, int]:
        return {normalize_label(label): i for label, i in self.label_to_id.items()}

    def with_labels(self, labels: np.ndarray) -> Self:
        """Return a vocabulary to which the unknown ones of ``labels``, of shape (n,), are appended in sorted order."""
        new_labels = sorted({normalize_label(str(label)) for label in labels[self.find_ids(labels) < 0]})
        return self.from_labels(self.kind, [*self.labels, *new_labels]) if new_labels else self

    def find_ids(self, labels: Iterable[Any]) -> np.ndarray:
        """Return the id of each label, or -1 for an unknown one: shape (n,)."""
        ids, labels = self.label_to_id, map(str, labels)
        return np.array([ids[x] if x in ids else self._normalized_ids.get(normalize_label(x), -1) for x in labels], int)

    def encode(self, labels: Iterable[Any]) -> Tensor:
        """Return the id of each label: shape (n,). Raises :class:`UnknownLabelError` for an unknown one."""
        ids = self.find_ids(labels := list(labels))
        if len(unknown := np.flatnonzero(ids < 0)):
            suffix = f" {len(unknown) - 1:,} more are unknown." if len(unknown) > 1 else ""
            raise UnknownLabelError(self.describe_unknown(labels[unknown[0]]) + suffix)
        return torch.from_numpy(ids)

    def describe_unknown(self, label: Any, suggest: bool = True) -> str:
        hint = f" Nearest: {', '.join(map(repr, self._find_nearest(str(label))))}." if suggest else ""
        return f"Unknown {self.kind} {str(label)!r}.{hint}"

    def describe_untrained(self, label: str) -> str:
        return f"The {self.kind} {label!r} has no training triple, so its embedding is untrained."

    def _find_nearest(self, label: str, count: int = 3) -> list[str]:
        query, labels = label.casefold()[:200], list(self.labels)
        if len(labels) > _MAX_COMPARED_LABELS:
            bigrams = {query[i : i + 2] for i in range(max(len(query) - 1, 1))}
            overlaps = [sum(map(x.casefold().__contains__, bigrams)) - abs(len(x) - len(query)) / 100 for x in labels]
            labels = list(self.labels[np.argsort(overlaps)[-_MAX_COMPARED_LABELS:]])
        return sorted(labels, key=lambda x: -difflib.SequenceMatcher(None, query, x.casefold()).ratio())[:count]


class DisplayNames:
    """Readable names for some labels."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = {normalize_label(str(label)): str(name) for label, name in names.items()}

    def __bool__(self) -> bool:
        return bool(self._names)

    def get_name(self, label: Any) -> str | None:
        return self._names.get(normalize_label(label)) if isinstance(label, str) else None

    def format_label(self, label: str) -> str:
        """Return ``name [label]``, or the label if it has no name."""
        return f"{name} [{label}]" if (name := self.get_name(label)) else label

    def format_triples(self, triples: Iterable[Iterable[str]]) -> str:
        return "; ".join("{} -{}-> {}".format(*map(self.format_label, triple)) for triple in triples)
