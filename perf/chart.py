"""Results as a bar chart: shares of the copy ceiling on a GPU, and of the ideal counts without."""

from html import escape

from .report import copy_bandwidth, selection

COLOURS = ["#1f6feb", "#8c959f", "#d4a72c", "#bf3989", "#2da44e", "#8250df"]
LEFT, FULL, BAR = 270, 420, 8  # pixels: the labels, 100%, and a bar's height


def shares(results):
    if results["gpu"]:
        rows = selection(results)["kernels"].items()
        ceiling = copy_bandwidth(results)
        return f"Share of the copy ceiling, {results['gpu']}", {
            case: {name: row["bytes"] / s / ceiling for name, s in row["seconds"].items()}
            for case, row in rows
        }
    peers = {"sm_90": "tritonops"} | {name: name for name in ("eager", "torch.compile", "Liger")}
    return (
        "Bytes needed as a share of bytes moved, forward and backward. Counts, not GPU speed",
        {
            case: {name: 1 / row[who]["traffic"] for who, name in peers.items() if who in row}
            for case, row in results["counts"].items()
            if "multiples" in row["sm_90"]
        },
    )


def svg(results):
    title, cases = shares(results)
    colours = dict(zip({name: 0 for row in cases.values() for name in row}, COLOURS, strict=False))
    legend = " ".join(f'<tspan fill="{c}">■ {escape(name)}</tspan>' for name, c in colours.items())
    parts, y = [f'<text x="8" y="18" font-size="14">{escape(title)}</text>'], 52
    parts.append(f'<text x="8" y="38">{legend}</text>')
    for case, row in cases.items():
        parts.append(f'<text x="{LEFT - 6}" y="{y + 9}" text-anchor="end">{escape(case)}</text>')
        for name, share in row.items():
            size = f'width="{FULL * min(share, 1.15):.0f}" height="{BAR}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colours[name]}"/>')
            y += BAR
        y += BAR
    for share in (0.5, 1):
        x = LEFT + FULL * share
        parts.append(f'<path d="M{x:.0f} 46V{y}" stroke="black" stroke-dasharray="2"/>')
        parts.append(f'<text x="{x:.0f}" y="42" text-anchor="middle">{share:.0%}</text>')
    root = f'xmlns="http://www.w3.org/2000/svg" width="770" height="{y}" font-family="sans-serif"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg {root} font-size="11">', background, *parts, "</svg>", ""])
