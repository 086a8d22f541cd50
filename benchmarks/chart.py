"""Draw each case's speed-up over its fastest peer, from the results of speed.py.

python benchmarks/chart.py table.jsonl -o docs/speed.svg
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import results
from results import OURS, Comparison

_NAMES = {
    "resnet50": "ResNet-50",
    "mobilenetv2_100": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "bert_base": "BERT-base",
    "vit_b16": "ViT-B/16",
}
_PEERS = {"torch-compile": "torch.compile", "torch-eager": "PyTorch", "xla": "XLA"}
_WIDTH, _BARS_START, _BARS_WIDTH, _TOP, _ROW = 910, 230, 340, 76, 26
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 15px; font-weight: 600 } .figure { font-weight: 600 } .note { fill: #59636e }
.page { fill: #fff } .bar { fill: #2a6fc9 } .rule { stroke: #d8dee4 } .peer { stroke: #1f2328 }
"""


def chart(comparisons: Sequence[Comparison]) -> Element:
    speed_ups = [comparison.speed_up(comparison.best) for comparison in comparisons]
    most, bottom = math.ceil(max(speed_ups)), _TOP + _ROW * len(comparisons)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {bottom + 32}")

    def add(tag: str, kind: str = "", text: str = "", **attributes: object) -> None:
        given = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        SubElement(svg, tag, given | ({"class": kind} if kind else {})).text = text

    def across(speed_up: float) -> float:
        return round(_BARS_START + _BARS_WIDTH * speed_up / most, 1)

    title = f"Speed against the fastest peer: {statistics.geometric_mean(speed_ups):.2f}x by geometric mean"
    add("title", text=title)
    add("style", text=_STYLE)
    add("rect", "page", width="100%", height="100%")
    add("text", "title", title, x=16, y=28)
    add("text", "note", "Milliseconds: ours, and the peer's", x=across(most) + 50, y=_TOP - 10)
    add("text", "note", "peer", x=across(1), y=_TOP - 10, text_anchor="middle")
    for tick in range(most + 1):
        add("line", "rule", x1=across(tick), x2=across(tick), y1=_TOP, y2=bottom)
        add("text", "note", f"{tick}x", x=across(tick), y=bottom + 18, text_anchor="middle")
    for number, (comparison, speed_up) in enumerate(zip(comparisons, speed_ups, strict=True)):
        top, case = _TOP + _ROW * number, comparison.case
        line = top + 18
        peer, _, precision = comparison.peer.engine.rpartition("-")
        ours = f"{comparison.best.engine.removeprefix(f'{OURS}-').upper()} {comparison.best.ms:.3g}"
        theirs = f"{_PEERS.get(peer, peer)} {precision.upper()} {comparison.peer.ms:.3g}"
        name = f"{_NAMES.get(case.model, case.model)}, batch {case.batch}"
        add("text", "", name, x=_BARS_START - 10, y=line, text_anchor="end")
        add(
            "rect", "bar", x=_BARS_START, y=top + 5, width=round(across(speed_up) - _BARS_START, 1), height=17
        )
        add("text", "figure", f"{speed_up:.1f}x", x=across(speed_up) + 6, y=line)
        add("text", "note", f"{ours}; {theirs}", x=across(most) + 50, y=line)
    add("line", "peer", x1=across(1), x2=across(1), y1=_TOP - 4, y2=bottom)
    return svg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", "-o", type=Path, required=True)
    args = parser.parse_args()
    if not (comparisons := results.comparisons(results.read(args.results))):
        parser.error("no case has a right answer from tensorgraft and a time from a peer")
    svg = chart(comparisons)
    indent(svg)
    args.output.write_text(tostring(svg, "unicode") + "\n")


if __name__ == "__main__":
    main()
