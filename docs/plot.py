"""Draws docs/speed.svg from the output of `tutti compare --json` or `benches/mpis.py --save`. It needs matplotlib.

python docs/plot.py times.json
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
SIZES = {8: "8 B", 1 << 12: "4 KiB", 1 << 18: "256 KiB", 1 << 24: "16 MiB"}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    collectives = dict.fromkeys(cell["collective"] for cell in report["mpis"][0]["results"])
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tutti", "font.size": 10})
    figure, panels = pyplot.subplots(2, 3, figsize=(9.5, 5), sharex=True, sharey=True, layout="constrained")
    for panel, collective in zip(panels.flat, collectives):
        panel.axhline(1, color="black", linewidth=1)
        for mpi, colour in zip(report["mpis"], COLOURS):
            cells = [cell for cell in mpi["results"] if cell["collective"] == collective]
            points = [[cell[key] for cell in cells] for key in ("bytes", "speedup")]
            panel.loglog(*points, "o-", base=2, markersize=3, color=colour, label=f"beside {mpi['name']}")
        panel.set_title(collective)
        panel.set_xticks([*SIZES], SIZES.values())
        panel.set_yticks([1, 2, 4, 8], ["1x", "2x", "4x", "8x"])
        panel.grid(alpha=0.3)
    figure.supylabel(f"Tutti's speed on {report['ranks']} ranks (above 1x is faster)", fontsize=10)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).with_name("speed.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
