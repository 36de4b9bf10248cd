"""Migration of checkpoints from runs that started in format 1."""

import ast
import re
from pathlib import Path
from typing import Any

from ..utils import read_tree

#: The ``training_loop_kwargs`` that a recipe may set, apart from the learning rate factors.
_LOOP_OPTIONS = (
    *("num_candidates", "degree_share", "tails_per_query", "frequency_weighting", "negative_weight", "self_margin"),
    *("relation_prediction", "row_updates", "smooth_start", "smoothing", "near_candidates"),
)


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint of any format to the current one.

    :param state: the stored entries.
    :return: the entries, in which ``first_format`` is the format version of the run's first checkpoint.
    """
    setup = state.get("setup", {})
    # Format 1 lists the novelty bias as a submodule. Its weight is also among the model's settings.
    model = setup.get("model", "").replace("\n  (novelty): NoveltyBias()", "")
    return {"first_format": state.get("format_version", 1)} | state | {"setup": setup | {"model": model}}


def read_format_1_settings(checkpoint: Path, model: str) -> dict[str, Any]:
    """Read the settings of a run that started in format 1, which may differ from those of the current recipe.

    :param checkpoint: the checkpoint file.
    :param model: the name of the model that is to be trained.
    :return: overrides for ``recipe``. Empty if the file is missing, corrupted, newer, or belongs to another model.
    """
    try:
        state = migrate_checkpoint(read_tree(checkpoint, "checkpoint"))
    except OSError, ValueError:
        return {}
    setup = state["setup"]
    if state["first_format"] > 1 or not setup["model"].startswith(f"{model}("):
        return {}
    optimizer, optimizer_kwargs, lr_factors = ast.literal_eval(setup["optimizer"])
    model_kwargs = re.findall(r"(\w+)=([^,]+)", setup["model"].splitlines()[1])
    options = {key: ast.literal_eval(setup.get(key, "None")) for key in _LOOP_OPTIONS}
    dura_weights = re.findall(r"DURARegularizer\(weight=([^,]+)", setup["model"])
    return {
        "model_kwargs": {key: ast.literal_eval(value) for key, value in model_kwargs},
        "regularizer_kwargs": {"weight": float(dura_weights[0])} if dura_weights else {},
        "optimizer": optimizer.removeprefix("Row"),
        "optimizer_kwargs": {key: optimizer_kwargs[key] for key in ("lr", "weight_decay")},
        "training_loop_kwargs": options | {f"{kind}_lr_factor": lr_factors[kind] for kind in ("relation", "network")},
        "training_kwargs": {key: int(setup[key]) for key in ("num_epochs", "batch_size")},
    }
