"""Fitting ItôE's diffusion network to the number of tails of each query."""

import torch
from pykeen.pipeline import pipeline

import pykeen_itoe_unibi as api


def test_diffusion_width_correlates_with_tail_count_after_training_with_noise():
    arguments = api.recipe("ItoE", "UMLS", training_kwargs={"num_epochs": 3})
    model, queries = pipeline(**arguments, random_seed=0).model, torch.tensor([[0, 0], [5, 3]])
    assert model.settings["diffusion"] == "both"
    model.train()
    assert not torch.equal(model.score_t(queries), model.score_t(queries))
    scores = model.predict_t(queries).detach()
    with torch.no_grad():  # simulate the effect of weight decay over many epochs
        for parameter in model.interaction.diffusion_layers.parameters():
            parameter.zero_()
    model.post_parameter_update()
    table = api.diffusion_table(model)
    centered = table.groupby("relation")[["width", "tails"]].transform(lambda x: x - x.mean())
    assert centered.width.corr(centered.tails) > 0.75  # widths fitted on untrained embeddings reach 0.62
    assert torch.equal(scores, model.predict_t(queries))
