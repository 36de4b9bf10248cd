"""Plots of the analyses. Each function returns a matplotlib figure, and none uses pyplot's global state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ImportError("Plots require matplotlib: pip install matplotlib") from error

from ..models.itoe.diffusion import Trajectories


def create_figure(num_axes: int = 1, width: float = 4.6, height: float = 3.6) -> tuple[Figure, Any]:
    """Create a figure with one row of axes.

    :param num_axes: the number of axes.
    :param width: the width of each axes, in inches.
    :param height: the height of the figure, in inches.
    :return: the figure, and an array of its axes, shape: (num_axes,).
    """
    figure = Figure(figsize=(width * num_axes, height), layout="constrained")
    for axis in (axes := figure.subplots(1, num_axes, squeeze=False)[0]):
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _format_correlation(left: pd.Series, right: pd.Series) -> str:
    is_constant = min(left.nunique(), right.nunique()) < 2
    return "No variation to correlate" if is_constant else f"Spearman {left.corr(right, method='spearman'):.2f}"


def plot_training_curve(losses: Sequence[float], epochs: Sequence[int] = (), mrr: Sequence[float] = ()) -> Figure:
    """Plot the training loss and, if there is one, the validation MRR.

    :param losses: the training loss of each epoch.
    :param epochs: the epochs at which the model was validated.
    :param mrr: the validation MRR at each of ``epochs``.
    :return: the figure.
    """
    figure, axes = create_figure(2 if epochs else 1)
    curves = [(range(1, len(losses) + 1), losses, "training loss"), (epochs, mrr, "validation MRR")]
    for axis, (x, y, label) in zip(axes, curves, strict=False):
        axis.plot(x, y, marker="." if len(y) < 40 else None)
        axis.set(xlabel="epoch", ylabel=label)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def reliability(table: pd.DataFrame) -> Figure:
    """Plot the calibration curve of the top-1 answers. A marker's area grows with its bin's number of sampled queries.

    :param table: the result of ``pykeen_itoe_unibi.reliability``.
    :return: the figure.
    """
    figure, (axis,) = create_figure()
    axis.plot([0, 1], [0, 1], color="0.7", zorder=0)
    axis.scatter(table.probability, table.accuracy, s=10 + 300 * table.asked / table.asked.max(), alpha=0.8)
    axis.set(xlabel="probability of the first answer", ylabel="share that is right")
    return figure


def complexity(spectra: pd.DataFrame) -> Figure:
    """Plot each relation's singular values, and their imbalance against its complexity (UniBi's Figure 5).

    :param spectra: the result of ``relation_spectra``.
    :return: the figure.
    """
    figure, (left, right) = create_figure(2)
    for index, relation_class in enumerate(("1-1", "1-N", "N-1", "N-N")):
        if len(rows := spectra[(spectra["class"] == relation_class) & (spectra.complexity > 0)]):
            left.plot(np.stack(rows.singular_values.to_list()).T, color=f"C{index}", alpha=0.5, linewidth=0.8)
            right.scatter(rows.complexity, rows.imbalance, color=f"C{index}", label=relation_class, s=18, alpha=0.8)
    left.set(xlabel="index", ylabel="singular value", ylim=(0, None))
    right.set(xlabel="heads per tail + tails per head", ylabel="imbalance Δ")
    right.set_title(_format_correlation(spectra.complexity, spectra.imbalance))
    right.set_xscale("log", base=2)
    right.xaxis.set_major_formatter("{x:g}")
    right.legend()
    return figure


def diffusion(table: pd.DataFrame) -> Figure:
    """Draw a box plot of the queries' diffusion widths, binned by powers of two of their number of tails.

    :param table: the result of ``diffusion_table``.
    :return: the figure.
    """
    figure, (axis,) = create_figure(width=6)
    bins = dict(list(table.width.groupby(np.log2(table.tails).astype(int))))
    axis.boxplot(list(bins.values()), showfliers=False, tick_labels=[f"{2**x}+" if x else "1" for x in bins])
    title = _format_correlation(table.tails, table.width)
    axis.set(xlabel="true tails of the query", ylabel="diffusion width", title=title)
    return figure


def trajectories(paths: Trajectories, names: Mapping[str, str] | None = None, max_entities: int = 10) -> Figure:
    """Plot trajectories on their first two principal components, beside the tree of the entities that they visit.

    :param paths: the result of ``sample_trajectories``.
    :param names: a mapping from entity labels to display names.
    :param max_entities: the maximum number of entities per step in the tree. The most frequent are shown.
    :return: the figure.
    """
    figure, (left, right) = create_figure(2, width=5.5, height=4.4)
    points = paths.points.numpy() - paths.points.numpy().mean((0, 1))  # shape: (num_samples, num_steps + 1, dim)
    components = np.linalg.svd(points.reshape(-1, points.shape[-1]), full_matrices=False).Vh
    projected = points @ components[[0, min(1, len(components) - 1)]].T
    left.plot(*projected.T, color="0.6", alpha=0.2, linewidth=0.6, zorder=0)
    for step in range(projected.shape[1]):
        left.scatter(*projected[:, step].T, s=8 if step else 50, label=f"step {step}" if step else "start")
    left.set(xlabel="first principal axis", ylabel="second principal axis")
    left.legend()

    visits = paths.steps.pivot(index="sample", columns="step", values="entity")
    visits.insert(0, 0, paths.steps.attrs["start"])
    parent_y = pd.Series(0.0, visits.index)  # the y coordinate of each sample's previous node
    for step, entities in visits.items():
        frequencies = entities.value_counts(normalize=True).head(max_entities)
        # Sorting the nodes by the mean coordinate of their parents reduces edge crossings.
        order = parent_y.groupby(entities).mean()[frequencies.index].sort_values(kind="stable").index
        node_y = pd.Series((np.arange(len(order)) + 0.5) / len(order), order)
        for entity, y in node_y.items():
            label = (names or {}).get(entity, entity)[:24] + (f" {frequencies[entity]:.0%}" if step else "")
            box = {"facecolor": "white", "edgecolor": f"C{step}", "boxstyle": "round"}
            right.text(step, y, label, ha="center", va="center", size=8, bbox=box, parse_math=False)
        if step:
            for edge, count in pd.DataFrame({"from": parent_y, "to": entities.map(node_y)}).value_counts().items():
                right.plot([step - 1, step], edge, color="0.5", linewidth=0.3 + 8 * count / len(visits))
        parent_y = entities.map(node_y)
    right.set(xlim=(-0.5, visits.shape[1] - 0.5), ylim=(1, 0))
    right.set_axis_off()
    return figure


def rank_heatmap(ranks: pd.DataFrame) -> Figure:
    """Draw a heatmap of ranks, as in ItôE's Figures 5 and 6.

    :param ranks: the ranks, indexed by model name, shape: (num_models, num_triples).
    :return: the figure.
    """
    figure, (axis,) = create_figure(width=1.6 + 0.3 * ranks.shape[1], height=0.9 + 0.3 * len(ranks))
    axis.imshow(ranks, cmap="Oranges", norm="log", vmin=1, vmax=2 * max(ranks.to_numpy().max(), 4), aspect="auto")
    for (row, column), rank in np.ndenumerate(ranks.to_numpy()):
        axis.text(column, row, f"{rank:g}", ha="center", va="center", size=8)
    axis.set_yticks(range(len(ranks)), ranks.index, parse_math=False)
    axis.set_xticks(range(ranks.shape[1]), range(1, ranks.shape[1] + 1), size=8)
    axis.set(xlabel="triple")
    return figure
