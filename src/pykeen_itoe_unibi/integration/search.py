"""Arguments that are fixed in ``pipeline`` and searched in ``hpo_pipeline``."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..utils.pipeline_context import find_caller_locals


def create_range(value: float, factor: float) -> dict[str, Any]:
    """Return a log-uniform range around ``value`` for PyKEEN's HPO."""
    return {"type": "float", "low": value / factor, "high": value * factor, "log": True}


class SearchableKwargs(dict[str, Any]):
    """Keyword arguments, some of which a study varies by a factor.

    PyKEEN searches only the keys that such a dict lacks. So while a trial is sampled, it hides those keys and provides
    their ranges. The user's own range takes precedence.
    """

    def __init__(self, kwargs: Mapping[str, Any], factors: Mapping[str, float]) -> None:
        super().__init__(kwargs)
        self.factors = {key: factor for key, factor in factors.items() if kwargs.get(key)}

    def __iter__(self) -> Iterator[str]:  # with this override, Python copies the dict through `keys`
        return iter(self.keys())

    def keys(self) -> Any:
        variables = find_caller_locals("pykeen.hpo.hpo", "_get_kwargs")
        if variables is None or variables["kwargs"] is not self:
            return super().keys()
        ranges = {key: create_range(self[key], factor) for key, factor in self.factors.items()}
        ranges |= variables["kwargs_ranges"] or {}
        variables["_kwargs_ranges"].update(ranges)
        return [key for key in super().keys() if key not in ranges]  # noqa: SIM118
