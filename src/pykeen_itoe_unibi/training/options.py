"""The options of 1-vs-all training."""

from dataclasses import dataclass
from pathlib import Path

from ..utils import require_choice, require_count, require_positive, require_within


@dataclass(frozen=True)
class TrainingOptions:
    """The ``training_loop_kwargs`` of the OneVsAll loop. Checkpoints store the field names."""

    #: The number of negatives that a batch shares, sampled without replacement. ``None`` scores all entities.
    num_candidates: int | None = None
    #: The number of hard negatives per query, each the end of a two-step random walk from a true tail.
    near_candidates: int | None = None
    #: The weight of the degree distribution in the sampling distribution. The remainder is uniform.
    degree_share: float = 0.5
    #: Multiplies the importance weights of the sampled candidates.
    negative_weight: float = 1.0
    #: Added in training to the score of a query's head as its tail, for relations without self-loops.
    self_margin: float = 0.0
    #: The maximum number of triples with the same query that share one row of scores.
    tails_per_query: int = 8
    #: With the value w, a triple has the weight 1 - w + w · tail degree / maximum degree.
    frequency_weighting: float = 0.0
    #: The weight of the auxiliary loss for predicting the relation from the head and the tail.
    relation_prediction: float = 0.0
    #: ``"linear"`` decays the learning rate to zero, on top of any scheduler. ``"none"`` disables the decay.
    lr_decay: str = "linear"
    #: The learning rate of relation embeddings, relative to that of entity embeddings.
    relation_lr_factor: float = 1.0
    #: The learning rate of all other parameters, relative to that of entity embeddings.
    network_lr_factor: float = 1.0
    #: If given, entity embeddings are initialized to this norm by smoothing random vectors over the graph.
    smooth_start: float | None = None
    #: Whether to smooth entity embeddings over the graph after each epoch, if that improves the validation metric.
    smoothing: bool | None = None
    #: The dtype of the large matrix products: ``"auto"``, ``"float32"`` or ``"bfloat16"``.
    precision: str = "auto"
    #: Whether to use sparse gradients and lazy Adam updates. ``None`` decides by the size of the entity table.
    row_updates: bool | None = None
    #: A ``.safetensors`` checkpoint, which is written after epochs and resumed if it exists.
    resume_file: str | Path | None = None
    #: The time limit for training and validation.
    max_seconds: float | None = None
    #: The maximum number of steps.
    max_steps: int | None = None
    #: Whether to replay the step from CUDA graphs on a GPU.
    replay: bool = True
    #: Whether to compile the step with TorchInductor. ``None`` decides by the number of steps.
    compile: bool | None = None

    def __post_init__(self) -> None:
        # `None` disables an option whose default is `None`.
        for name in ("num_candidates", "near_candidates", "tails_per_query", "max_steps"):
            if (value := getattr(self, name)) is not None:
                require_count(name, value)
        for name in ("negative_weight", "relation_lr_factor", "network_lr_factor", "max_seconds", "smooth_start"):
            if (value := getattr(self, name)) is not None or getattr(TrainingOptions, name) is not None:
                require_positive(name, value)
        for name, maximum in (("degree_share", 1), ("frequency_weighting", 1), ("self_margin", 50)):
            require_within(name, getattr(self, name), 0, maximum)
        require_within("tails_per_query", self.tails_per_query, 1, 1024)
        require_within("relation_prediction", self.relation_prediction, 0)
        require_choice("lr_decay", self.lr_decay, ("linear", "none"))
        require_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        if self.resume_file is not None and Path(self.resume_file).suffix != ".safetensors":
            raise ValueError(f"resume_file must have the suffix .safetensors, but is {self.resume_file}.")

    @property
    def lr_factors(self) -> dict[str, float]:
        """The learning rate factor of each parameter group."""
        return {"entity": 1.0, "relation": self.relation_lr_factor, "network": self.network_lr_factor}
