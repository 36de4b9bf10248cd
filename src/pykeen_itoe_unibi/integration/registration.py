"""Registration of entry points with PyKEEN's resolvers.

PyKEEN reads entry points for datasets only, while it is partially initialized. Loading our datasets imports this
package, which then defers twice: until a PyKEEN submodule has been imported, and until its resolver is first used.
Only then are the classes imported, so no import order reaches a partially initialized module.
"""

from typing import Any
lazy from importlib.metadata import entry_points

import pykeen

#: For each PyKEEN submodule: its resolver, and the entry-point group of the classes to register there.
_RESOLVERS = {
    "models": ("model_resolver", "pykeen.models"),
    "nn": ("interaction_resolver", "pykeen.interactions"),
    "regularizers": ("regularizer_resolver", "pykeen.regularizers"),
    "training": ("training_loop_resolver", "pykeen.training_loops"),
    "evaluation": ("evaluator_resolver", "pykeen.evaluators"),
}


def _register_on_first_use(module_name: str, module: Any) -> None:
    attribute, group = _RESOLVERS[module_name]
    resolver = getattr(module, attribute)
    resolver_class = type(resolver)

    class DeferredResolver(resolver_class):  # type: ignore[valid-type, misc]
        def __getattribute__(self, name: str) -> Any:
            if name in ("lookup_dict", "synonyms"):
                self.__class__ = resolver_class
                for cls in (entry_point.load() for entry_point in entry_points(group=group)):
                    self.register(cls, synonyms=vars(cls).get("synonyms"), raise_on_conflict=False)
            return object.__getattribute__(self, name)

    resolver.__class__ = DeferredResolver


def install_hooks() -> None:
    """Hook the PyKEEN submodules that are imported, and those that will be."""

    class HookedModule(type(pykeen)):  # type: ignore[misc]
        # Python sets `pykeen.models` when that import finishes, even if it began before ours.
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name in _RESOLVERS:
                _register_on_first_use(name, value)

    pykeen.__class__ = HookedModule
    for name in _RESOLVERS.keys() & vars(pykeen).keys():
        _register_on_first_use(name, vars(pykeen)[name])
