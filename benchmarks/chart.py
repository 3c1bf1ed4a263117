"""The comparison with peers as a picture."""

from pathlib import Path

from matplotlib.figure import Figure as Canvas

from .harness import Figure

_COLOURS = {"kernel": "#1f6feb", "floor": "#c9ced4"}


def draw(results: dict[str, dict[str, Figure]], path: Path) -> None:
    canvas = Canvas(figsize=(12, 6.6), layout="constrained")
    for axes, (title, figures) in zip(canvas.subplots(3, 2).flat, results.items(), strict=True):
        medians = [figure.median for figure in figures.values()]
        # One outlier would flatten every other bar, so it runs off the edge.
        second, first = sorted(medians)[-2:]
        edge = first if first < 10 * second else 1.3 * second
        bars = axes.barh(
            list(figures),
            [min(median, edge) for median in medians],
            color=[_COLOURS.get(name, "#7d8590") for name in figures],
        )
        labels = [f"{m:,.{2 if m < 100 else 0}f}{' →' * (m > edge)}" for m in medians]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set(xlim=(0, edge * 1.2), xticks=[])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    canvas.savefig(path, dpi=110)
