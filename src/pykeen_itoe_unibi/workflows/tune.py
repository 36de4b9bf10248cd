"""Hyperparameter search with Optuna around a recipe, scored on the validation triples."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import optuna
import torch
from optuna.trial import TrialState
from pykeen.pipeline import pipeline
from pykeen.training.training_loop import NonFiniteLossError
from sqlalchemy.exc import DBAPIError

from ..recipes import get_model_class, merge_settings
from ..training.checkpoints import compute_fingerprint
from ..utils.checks import NonFiniteScoreError, require_count

logger = logging.getLogger(__name__)


def tune_settings(
    arguments: dict[str, Any], trials: int, seed: int, file: Path, scratch: dict[str, Any]
) -> dict[str, Any]:
    """Search for the hyperparameters with the best validation MRR. The first trial uses ``arguments`` unchanged.

    :param arguments: the arguments of ``pipeline``, as ``recipe`` returns them.
    :param trials: the total number of trials, including those that an earlier call completed.
    :param seed: the random seed of the sampler and of each trial.
    :param file: the SQLite file that stores the study, so that a repeated call resumes it.
    :param scratch: overrides that only set the paths of temporary files. They are not part of the study's identity.
    :return: the best trial's overrides, such as ``{"optimizer_kwargs": {"lr": 0.01}}``.
    """
    require_count("trials", trials)
    if arguments["dataset"].validation is None:
        raise ValueError("The graph is too small to hold out validation triples, which tuning needs.")
    settings = {key: value for key, value in arguments.items() if key not in ("dataset", "evaluator_kwargs")}
    identity = repr((settings, seed, compute_fingerprint(arguments["dataset"].training)))
    digest = hashlib.sha256(identity.encode()).hexdigest()
    url = f"sqlite:///{file.resolve()}".replace("%", "%25").replace("?", "%3F")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(storage=url, study_name=digest[:16], direction="maximize", load_if_exists=True)
        return _run_trials(study, merge_settings(arguments, scratch), trials, seed)
    except (DBAPIError, optuna.exceptions.StorageInternalError) as error:
        cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise OSError(f"Could not store the trials in {file}: {cause}.") from error


def _run_trials(study: optuna.Study, arguments: dict[str, Any], trials: int, seed: int) -> dict[str, Any]:
    """Run the remaining trials with ask-and-tell, because ``Study.optimize`` logs a traceback even for Ctrl-C."""
    initial_values, search_space = {}, dict[str, Any]()
    for group, factors in get_model_class(arguments["model"]).search_factors.items():
        for key, factor in factors.items():
            if value := (arguments[group] or {}).get(key):
                initial_values[name := f"{group}.{key}"] = value
                search_space[name] = optuna.distributions.FloatDistribution(value / factor, value * factor, log=True)
    completed_count = len(study.get_trials(states=[TrialState.COMPLETE]))
    if not completed_count:
        study.enqueue_trial(initial_values)
    # The offset keeps a resumed study from sampling the same values again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(seed + len(study.trials)) % 2**32)
    for _ in range(trials - completed_count):
        trial = study.ask(search_space)
        settings = merge_settings(arguments, unflatten_settings(trial.params))
        try:
            mrr = pipeline(**settings, random_seed=seed, use_testing_data=False, use_tqdm=False).get_metric("mrr")
        except (NonFiniteLossError, NonFiniteScoreError, torch.OutOfMemoryError) as error:
            logger.info("Trial %s failed: %s", trial.number + 1, error)
            study.tell(trial, state=TrialState.FAIL)
        else:
            logger.info("Trial %s: validation MRR %.4f", trial.number + 1, mrr)
            study.tell(trial, mrr)
    if not study.get_trials(states=[TrialState.COMPLETE]):
        raise ValueError("Every trial failed. Try a lower learning rate or a smaller model.")
    return unflatten_settings(study.best_params)


def unflatten_settings(flat_settings: dict[str, Any], separator: str = ".") -> dict[str, Any]:
    """Convert ``{"group.key": value}`` to ``{"group": {"key": value}}``.

    :param flat_settings: values by name. A name without ``separator`` stays at the top level.
    :param separator: the text between a group and its key.
    :return: the nested settings.
    """
    settings: dict[str, Any] = {}
    for name, value in flat_settings.items():
        group, _, key = name.partition(separator)
        settings[group] = settings.get(group, {}) | {key: value} if key else value
    return settings
