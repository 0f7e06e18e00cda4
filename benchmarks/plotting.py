"""The charts in docs/."""

from matplotlib import pyplot, ticker

from benchmarks.harness import format_ratio

BLUE = "#0072b2"
ORANGE = "#d55e00"

pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}


def _save_figure(figure, path):
    figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def plot_accuracy_curves(learning_curve_table, noise_table, path):
    """In both tables of the suite `stream_experiments`, the first column is x and the next two are accuracies."""
    figure, all_axes = pyplot.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for axes, table in zip(all_axes, (learning_curve_table, noise_table), strict=True):
        for column, color in ((1, BLUE), (2, ORANGE)):
            points = [(int(row[0].replace(",", "")), float(row[column])) for row in table["rows"] if row[column]]
            axes.plot(*zip(*points, strict=True), "o-", color=color, label=table["header"][column])
        axes.grid(axis="y", color="#ddd")
        axes.set_xlabel(table["header"][0])
    all_axes[0].set(xscale="log", ylabel="accuracy, %")
    all_axes[0].legend(frameon=False)
    _save_figure(figure, path)


def plot_speedups(speedups_by_group, path):
    """Draw a bar from 1 to each ratio, under a heading for each group."""
    lines = [line for group, speedups in speedups_by_group.items() for line in (group, *speedups)]
    figure, axes = pyplot.subplots(figsize=(8, 0.19 * len(lines) + 0.8), layout="constrained")
    axes.set_yticks(range(len(lines)), [line if isinstance(line, str) else line.case for line in lines], fontsize=9)
    for index, (line, label) in enumerate(zip(lines, axes.get_yticklabels(), strict=True)):
        if isinstance(line, str):
            label.set_fontweight("bold")
            continue
        axes.barh(index, line.ratio - 1, left=1, color=BLUE if line.ratio >= 1 else ORANGE)
        position = {"xy": (max(line.ratio, 1), index), "xytext": (3, 0), "textcoords": "offset points"}
        axes.annotate(format_ratio(line.ratio), va="center", fontsize=9, **position)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.set(xscale="log", xlabel="the fastest peer's time over ours", ylim=(len(lines) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.tick_params(axis="y", length=0)
    _save_figure(figure, path)
