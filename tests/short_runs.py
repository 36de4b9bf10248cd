"""Twelve-step training runs that cover the configurations of the recipes and the papers."""

from oracles import create_random_factory

from pykeen_itoe_unibi import ItoE, OneVsAllTrainingLoop, UniBi

_PAPER_KWARGS = {"manifold": "sphere", "linear_drift": "none", "diffusion": "noise", "learn_curvature": True}
CONFIGS = {
    "exact UniBi": (UniBi, {"rotation": "O3", "regularizer": "DURA"}, {"self_margin": 2}),
    "sampled UniBi": (
        UniBi,
        {"regularizer": "N3"},
        {"num_candidates": 10, "relation_prediction": 1, "near_candidates": 2},
    ),
    "matrix ItoE": (ItoE, {"linear_drift": "matrix", "regularizer": "DURA"}, {"optimizer": "AdamW"}),
    "paper ItoE": (ItoE, _PAPER_KWARGS | {"loss": "Softplus"}, {"num_candidates": 10, "tails_per_query": 1}),
}


def train_briefly(config, device="cpu", callbacks=None, **options):
    """Return the loss of each epoch and the final parameters."""
    cls, model_kwargs, loop_kwargs = CONFIGS[config]
    factory = create_random_factory(41, 3, 300)
    model = cls(triples_factory=factory, embedding_dim=12, init_scale=0.3, random_seed=0, **model_kwargs).to(device)
    # A large eps prevents Adam from amplifying the rounding errors of analytically zero gradients.
    options = {"optimizer_kwargs": {"lr": 0.02, "eps": 1e-3}, "precision": "float32"} | loop_kwargs | options
    loop = OneVsAllTrainingLoop(model=model, triples_factory=factory, **options)
    losses = loop.train(factory, 2, 100, callbacks=callbacks)
    return losses, [parameter.detach() for parameter in model.parameters()]
