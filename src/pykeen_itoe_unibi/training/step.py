"""An eager training step: the gradient computation and the parameter update. Callbacks run between the two."""

import logging
import math
import sys
from dataclasses import dataclass

import torch
from pykeen.training.training_loop import is_oom_error
from pykeen.utils import get_batchnorm_modules
from torch import Tensor

from ..scoring import FactorizedModel
from ..utils import distributed
from .batches import Batch
from .objective import Objective

logger = logging.getLogger(__name__)

#: PyKEEN's models may allocate (num_queries, num_candidates, dim) elements. This bounds that number per sub-batch.
_MAX_ELEMENTS_PER_SUB_BATCH = 2**24
#: The loss, shape: (), followed by the gradient of each parameter.
type StepOutput = list[Tensor | None]


@dataclass
class Step:
    """Computes a batch's gradients, accumulated over sub-batches, and updates the parameters."""

    objective: Objective
    optimizer: torch.optim.Optimizer
    #: Whether to halve ``sub_batch_size`` after an out-of-memory error.
    retries_on_oom: bool
    #: The maximum number of queries per forward pass.
    sub_batch_size: int = sys.maxsize

    def __post_init__(self) -> None:
        self.model = model = self.objective.model
        self.parameters = [*group["params"] for group in self.optimizer.param_groups]
        if get_batchnorm_modules(model):  # sub-batches would change the batch statistics
            self.retries_on_oom = False
        elif not self.objective.is_factorized:
            size = min(self.objective.options.num_candidates or sys.maxsize, model.num_entities)
            if not isinstance(model, FactorizedModel):
                size *= sum(math.prod(table.shape) for table in getattr(model, "entity_representations", ()))
            self.sub_batch_size = min(self.sub_batch_size, max(_MAX_ELEMENTS_PER_SUB_BATCH // max(size, 1), 1))

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Compute the batch's loss, shape: (), and store the gradients in the parameters if autograd is enabled."""
        local_batch = self.objective.lookup.get_local_batch(batch)
        while (loss := self._try_accumulate(local_batch)) is None:
            logger.warning("Out of memory: accumulating gradients with sub_batch_size=%d.", self.sub_batch_size)
            self.model._free_graph_and_cache()
        if torch.is_grad_enabled():
            self.objective.lookup.assign_gradients(batch, loss)
        else:
            distributed.all_reduce_sum([loss])
        return loss

    def compute_output(self, batch: Batch) -> StepOutput:
        """Return the loss, shape: (), and each parameter's gradient, in buffers that no later eager step reuses."""
        loss = self.compute_gradients(batch)
        self.objective.lookup.buffers.clear()
        return [loss, *(parameter.grad for parameter in self.parameters)]

    def _try_accumulate(self, batch: Batch) -> Tensor | None:
        """Run all sub-batches. Returns the loss, shape: (), or ``None`` after halving ``sub_batch_size``."""
        for parameter in self.parameters:
            parameter.grad = None
        self.objective.lookup.records.clear()
        total, count = torch.zeros((), device=batch.heads.device), math.ceil(len(batch.heads) / self.sub_batch_size)
        try:
            for i in range(count):
                loss = self.objective(batch if count == 1 else batch.select_queries(slice(i, None, count)))
                if torch.is_grad_enabled():
                    loss.backward(retain_graph=count > 1)  # R-GCN encodes its entities once for all sub-batches
                total += loss.detach()
                del loss
                self.model.post_forward_pass()
        except RuntimeError as error:
            size = min(self.sub_batch_size, len(batch.heads)) // 2
            if not (self.retries_on_oom and size and is_oom_error(error)):
                raise
            self.sub_batch_size = size
            return None
        return total

    def update_parameters(self) -> None:
        """Apply the stored gradients."""
        self.optimizer.step()
        self.model.post_parameter_update()
