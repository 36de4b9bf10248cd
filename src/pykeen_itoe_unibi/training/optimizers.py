"""Optimizers with one parameter group per kind of parameter, and Adam for sparse gradients."""

import inspect
from typing import Any

import torch
from pykeen.models import Model
from torch import Tensor
from torch.optim.adam import adam

from ..utils import put_rows
from .options import TrainingOptions


class RowAdam(torch.optim.Adam):
    """Lazy Adam: a sparse gradient updates only the weights and moments of its rows.

    Checkpoints store the name of this class.
    """

    def _init_group(self, group: dict[str, Any], *args: Any) -> bool:  # type: ignore[override]
        """Apply a group's sparse gradients, and hide them from ``Adam.step``, which collects its inputs here."""
        dense_parameters = []
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                self._update_rows(parameter, parameter.grad, group)
            else:
                dense_parameters.append(parameter)
        return super()._init_group(group | {"params": dense_parameters}, *args)

    def _update_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Apply a sparse gradient. Both tensors have the shape (num_embeddings, dim)."""
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        rows, values = gradient._indices()[0], gradient._values()
        if not gradient.is_coalesced():
            # `coalesce` would synchronize a GPU with the host. So each duplicate of a row gets the summed gradient.
            indices = torch.searchsorted(rows.sort().values, rows)
            values = torch.zeros_like(values).index_add_(0, indices, values).index_select(0, indices)
        tables = parameter, state["exp_avg"], state["exp_avg_sq"]
        weights, exp_avg, exp_avg_sq = updated = [table.index_select(0, rows) for table in tables]
        options = {"fused": group["fused"], "lr": group["lr"], "eps": group["eps"], "amsgrad": False, "maximize": False}
        options["beta1"], options["beta2"] = group["betas"]
        adam([weights], [values], [exp_avg], [exp_avg_sq], [], [state["step"]], weight_decay=0, **options)
        for table, new_values in zip(tables, updated, strict=True):
            put_rows(table, rows, new_values)


def create_optimizer(cls: Any, defaults: dict[str, Any], model: Model, options: TrainingOptions) -> Any:
    """Create an optimizer with parameter groups for entities, relations and the network.

    :param cls: the optimizer class. Adam is replaced by :class:`RowAdam`; Adam and AdamW are fused by default.
    :param defaults: the optimizer's hyperparameters.
    :param model: the model.
    :param options: provides the learning rate factor of each group.
    :return: the optimizer.
    """
    groups: dict[str, list[Tensor]] = {kind: [] for kind in options.lr_factors}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = name.partition("_representations")[0]
            groups[kind if kind in groups else "network"].append(parameter)
    cls = RowAdam if cls is torch.optim.Adam else cls
    if cls in (RowAdam, torch.optim.AdamW) and defaults["fused"] is None:
        defaults = defaults | {"fused": model.device.type in ("cpu", "cuda") and not defaults["foreach"]}
    param_groups = [{"params": x, "lr": defaults["lr"] * options.lr_factors[kind]} for kind, x in groups.items() if x]
    return cls(param_groups, **{name: x for name, x in defaults.items() if name in inspect.signature(cls).parameters})
