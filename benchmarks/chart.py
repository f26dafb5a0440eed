"""The bar chart of docs/performance.md."""


def draw(speeds, file):
    """Save a bar chart to `file`. `speeds` holds tokens a second, by workload and then by system."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((10, 3 * -(-len(speeds) // 2)), layout="constrained")
    for place, (title, by_system) in enumerate(speeds.items(), 1):
        axes = figure.add_subplot(-(-len(speeds) // 2), 2, place)
        colours = ["#0b6e99" if name.startswith("Handrail") else "#b4b9bf" for name in by_system]
        axes.bar_label(axes.barh(list(by_system), list(by_system.values()), color=colours), fmt="%.0f", padding=3)
        axes.set_title(f"{title} (tokens/s)", loc="left", fontsize=11)
        axes.set(xticks=[], xmargin=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None})
