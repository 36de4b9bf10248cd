import statistics
import time
from types import SimpleNamespace

import pytest
from pykeen.models import DistMult, TransE

import pykeen_itoe_unibi as api
from pykeen_itoe_unibi.workflows import compare as compare_module


class BrokenModel(DistMult):
    def __init__(self, **kwargs):
        raise NotImplementedError("needs\nliterals")


class UniBiSubclass(api.UniBi):
    """A ``GraphModel`` whose name the package does not know."""


def test_compare_averages_seeds_and_reports_failed_models(monkeypatch):
    pipeline, mrr_by_seed = compare_module.pipeline, {}

    def run_one_epoch(**arguments):
        result = pipeline(**arguments, epochs=1)
        mrr_by_seed[arguments["random_seed"]] = result.get_metric("mrr")
        return result

    monkeypatch.setattr(compare_module, "pipeline", run_one_epoch)
    table = api.compare("Nations", models=[BrokenModel, "distmult"], seed=3, seeds=2)
    assert table.model.tolist() == ["BrokenModel", "DistMult"] and list(mrr_by_seed) == [3, 4]
    assert table.error[0] == "NotImplementedError: needs literals" and table.mrr.isna().tolist() == [True, False]
    mean, std = statistics.mean(mrr_by_seed.values()), statistics.stdev(mrr_by_seed.values())
    assert (table.mrr[1], table.mrr_std[1]) == pytest.approx((mean, std))
    _, failed_line, trained_line = compare_module.format_comparison(table).splitlines()
    assert failed_line.endswith("needs literals") and f"{mean:.3f}±{std:.3f}" in trained_line
    with pytest.raises(ValueError, match="Unknown model 'RotatF'. Nearest: RotatE"):
        api.compare("no graph is read", models=["TransE", "RotatF"])


def test_slow_validation_stays_within_the_time_limit(monkeypatch):
    """Only scoring advances the fake clock. One full validation would take 40 seconds, and the limit is 15."""
    clock = SimpleNamespace(now=0.0)

    class SlowModel(DistMult):
        def score_t(self, hr_batch, **kwargs):
            clock.now += len(hr_batch) * (0.001 if self.training else 0.1)
            return super().score_t(hr_batch, **kwargs)

    for name in ("monotonic", "time"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    row = api.compare("Nations", 15, [SlowModel]).iloc[0]
    assert 10 < row.training_seconds <= 15, row.error


@pytest.mark.parametrize(
    ("model_class", "timed_out", "results", "expected"),
    [
        (api.UniBi, True, [0.1, 0.2], True),
        (api.UniBi, True, [0.1], True),
        (api.UniBi, True, [0.2, 0.1], False),
        (api.UniBi, False, [0.1, 0.2], False),
        (UniBiSubclass, False, [0.1, 0.2], False),
        (TransE, False, [0.1, 0.2], True),
        (TransE, False, [0.2, 0.2], False),
    ],
)
def test_still_improving_marks_an_unconverged_run(model_class, timed_out, results, expected):
    result = SimpleNamespace(
        model=object.__new__(model_class),
        training_loop=SimpleNamespace(timed_out=timed_out),
        stopper=SimpleNamespace(results=results),
    )
    assert compare_module._is_still_improving(result) == expected
