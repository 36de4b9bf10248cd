"""A self-contained HTML report on a stored model. Its layout and text are in report.html.jinja."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ..analysis import plots
from ..inference.predictor import NamesLike, Predictor
from ..storage import find_model_file, load
from ..utils import write_text
from .directory import METRICS_FILE, ModelDirectory
from .evaluation import compute_wilson_interval

#: A relation with fewer test triples is omitted from the summary table.
_MIN_TEST_TRIPLES = 20
_NUM_DISCOVERIES = 15
#: The search for discoveries samples queries until it reaches either limit.
_MAX_QUERIES, _MAX_SCORES = 300_000, 2**32


def report(directory: str | Path, path: str | Path | None = None, names: NamesLike = None) -> Path:
    """Write an HTML report on a stored model. It has test metrics only if ``train`` recorded them.

    :param directory: the model's directory or file.
    :param path: the output file. Defaults to report.html in the model's directory.
    :param names: a mapping from labels to display names, or a file of both.
    :return: the path of the report.
    """
    model, model_directory = load(directory), find_model_file(directory).parent
    predictor = Predictor(model, names)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= dict(percent="{:.0%}".format, thousands="{:,}".format, name=predictor.names.format_label)
    environment.filters |= {"interval": compute_wilson_interval, "table": _format_table, "png": _encode_png}
    environment.globals |= {"plots": plots, "DataFrame": pd.DataFrame, "min_test_triples": _MIN_TEST_TRIPLES}
    html = environment.get_template("report.html.jinja").render(
        title=f"{type(model).__name__}: {model.num_entities:,} entities, {model.num_real_relations:,} relations",
        metrics=ModelDirectory(model_directory).read_json(METRICS_FILE),
        relations=model.graph.relations.labels.tolist(),
        discoveries=None if model.state.reranker is None else _explain_discoveries(predictor),
        analysis=model.analyze(),
        settings={"setting": list(model.settings), "value": list(map(str, model.settings.values()))},
    )
    path = model_directory / "report.html" if path is None else Path(path)
    write_text(path, html)
    return path


def _explain_discoveries(predictor: Predictor) -> dict[str, Any]:
    """Return the most probable missing triples with two explanations each, and the fraction of queries searched."""
    max_queries = min(_MAX_QUERIES, _MAX_SCORES // predictor.model.num_entities)
    table = predictor.discover(k=_NUM_DISCOVERIES, most_queries=max_queries)
    triples = table[["head", "relation", "tail"]].to_numpy()
    explanations = [predictor.explain(h, r, t, k=2).head(2).to_dict("records") for h, r, t in triples]
    return {"rows": zip(triples, table.probability, explanations, strict=True), **table.attrs}


def _format_table(rows: Any) -> str:
    """Render anything that ``pd.DataFrame`` accepts as an escaped HTML table, without its array-valued columns.

    It is the only filter whose output the template marks as safe.
    """
    table = pd.DataFrame(rows).rename(columns=lambda x: x.replace("_at_", "@").replace("_", " ").replace("mrr", "MRR"))
    table = table.drop(columns=[name for name in table if isinstance(table[name].iloc[0], np.ndarray)])
    return f"<div>{table.to_html(index=False, border=0, float_format='{:.3f}'.format, escape=True)}</div>"


def _encode_png(figure: Any) -> str:
    """Render a matplotlib figure as a base64-encoded PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()
