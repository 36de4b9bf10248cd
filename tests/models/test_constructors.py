"""The models' constructors repeat their interactions' parameters, from which ``pykeen train`` builds its options."""

from inspect import signature

import pytest
from oracles import create_random_factory

from pykeen_itoe_unibi import ItoE, UniBi

NON_DEFAULT_STRINGS = {"manifold": "sphere", "linear_drift": "matrix", "diffusion": "noise", "rotation": "O3"}


def get_defaults(cls):
    return {name: x.default for name, x in signature(cls.__init__).parameters.items() if x.default is not x.empty}


@pytest.mark.parametrize("cls", [ItoE, UniBi])
def test_defaults_match_interaction_and_arguments_reach_settings(cls):
    defaults, interaction_defaults = get_defaults(cls), get_defaults(cls.interaction_class)
    assert interaction_defaults and {name: defaults[name] for name in interaction_defaults} == interaction_defaults
    # One argument at a time, so that swapping two arguments with equal defaults fails too.
    for name, default in defaults.items():
        value = not default if isinstance(default, bool) else NON_DEFAULT_STRINGS.get(name) or default + 4
        model = cls(triples_factory=create_random_factory(), random_seed=0, **{name: value})
        assert value != default and dict(model.settings) == defaults | {name: value}
