"""The reranker's feature extractors. Each module of this package is imported, so a new one needs no registration."""

import importlib
import pkgutil

from .base import ExplanationRequest, FeatureContext, FeatureExtractor, Reason, TripleBatch


def find_extractors() -> dict[str, type[FeatureExtractor]]:
    """Return the extractor classes of this package by name, in the order of their features."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    values = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    classes = {cls for cls in values if issubclass(cls, FeatureExtractor) and cls is not FeatureExtractor}
    return {cls.name: cls for cls in sorted(classes, key=lambda cls: (cls.order, cls.name))}
