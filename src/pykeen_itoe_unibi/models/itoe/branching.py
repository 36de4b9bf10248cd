"""Fitting ItôE's diffusion to the number of answers of each query.

Dividing a query's probability among n tails lowers each one's score by about log n. The diffusion is fitted so that
the noise costs as much on average: its expected squared length is log(1 + n). The drift is frozen, so no score changes.
"""

import torch

from ..base import GraphModel
from .interaction import ItoEInteraction

_NUM_STEPS, _BATCH_SIZE, _LEARNING_RATE, _INIT_SCALE = 400, 2048, 0.02, 0.1


@torch.inference_mode(False)
@torch.enable_grad()
def fit_branching(model: GraphModel, interaction: ItoEInteraction) -> None:
    """Regress the log width on the training queries with Adam, deterministically."""
    if not len(model.graph.triples):
        raise ValueError("Fitting the diffusion needs a model that was built from a triples factory with triples.")
    heads, directions, counts = model.graph.index.to(model.device).list_queries()
    has_step = model.to_directions(relation_ids := model.to_relation_ids(directions)) == directions
    heads, relation_ids, counts = heads[has_step], relation_ids[has_step], counts[has_step]
    with torch.no_grad():
        frozen = interaction.prepare_relations(model.get_relation_rows())
        entities = [rows.detach() for rows in model.get_entity_rows()]
    tables = dict(zip(interaction.relation_parts, model.relation_representations, strict=True))
    outputs = {name: tables[name] for name in ("diffusion_weight", "diffusion_bias")}
    parameters = [p for module in (interaction.diffusion_layers, *outputs.values()) for p in module.parameters()]
    optimizer, generator = torch.optim.Adam(parameters, lr=_LEARNING_RATE), torch.Generator().manual_seed(0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _NUM_STEPS)
    if interaction.trains_with_noise:  # training shrinks the noise, and weight decay then leaves dead units
        for parameter in parameters:
            parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) * _INIT_SCALE)
    for _ in range(_NUM_STEPS):
        rows = torch.randint(len(heads), (_BATCH_SIZE,), generator=generator).to(model.device)
        relations = frozen | {name: representation(indices=None) for name, representation in outputs.items()}
        std = interaction.compute_diffusion([x[heads[rows]] for x in entities], relations, relation_ids[rows])
        squared_length = std.square() * interaction.embedding_dim / frozen["curvature"][relation_ids[rows]]
        optimizer.zero_grad()
        ((squared_length + 1e-12).log() - counts[rows].log1p().log()).square().mean().backward()
        optimizer.step()
        scheduler.step()
    optimizer.zero_grad()
