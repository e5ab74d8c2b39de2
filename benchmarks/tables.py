"""Shows the results of races as a Markdown table and as a chart."""

import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

COLUMNS = [
    "workload",
    "fastest peer",
    "its µs",
    "untuned",
    "tuned",
    "`exact=False`",
    "compile s",
    "trials",
]
UNTUNED_COLUMNS = COLUMNS[:4]
KINDS = "untuned", "tuned", "inexact"
MOST_RATIO = 2.5  # in a mean, so that one weak peer cannot carry it


def table(columns, rows):
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def failure(error):
    """The first line of an error, cut to fit in a cell."""
    return "failed: " + str(error).strip().partition("\n")[0][:80].replace("|", "/")


def capped_mean(ratios):
    return statistics.geometric_mean(min(x, MOST_RATIO) for x in ratios)


def ratio(result, kind):
    """Where no change of algorithm applies, `exact=False` gives the tuned kernel."""
    seconds = result.get(kind, result.get("tuned", result["untuned"]))
    return result["peer seconds"] / seconds


def race_rows(results, kept):
    """Rows for each result as it comes, which is also appended to `kept`, and then the means."""
    for result in results:
        kept.append(result)
        ratios = [f"{ratio(result, x):.2f}" if x in result else "" for x in KINDS]
        failed = len(result.get("failures", ()))
        trials = f"{result.get('trials', '')}{f', {failed} failed' * bool(failed)}"
        yield [
            result["name"],
            result["peer"],
            f"{result['peer seconds'] * 1e6:,.0f}",
            *ratios,
            f"{result['compile']:.1f}",
            trials,
        ]
    means = (statistics.geometric_mean(ratio(x, kind) for x in kept) for kind in KINDS)
    yield ["**geometric mean**", "", "", *(f"**{mean:.2f}**" for mean in means), "", ""]


def untuned_rows(results):
    return (row[: len(UNTUNED_COLUMNS)] for row in race_rows(results, []))


def chart(results, path):
    figure = Figure(figsize=(7.5, 0.3 * len(results) + 1), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed over the fastest peer")
    for kind, shift, color in (("untuned", -0.19, "#9aa5ad"), ("tuned", 0.19, "#1f6fb2")):
        lengths = [ratio(result, kind) - 1 for result in results]
        axes.barh(
            [n + shift for n in range(len(results))], lengths, 0.36, left=1, color=color, label=kind
        )
    axes.axvline(1, color="black", lw=0.8)
    axes.set_yticks(range(len(results)), [result["name"] for result in results], fontsize=9)
    axes.set_xticks(ticks := [0.5, 0.75, 1, 1.5, 2, 3, 5], [f"{tick:g}x" for tick in ticks])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "loopwright"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None
        )
