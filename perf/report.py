"""usage: python -m perf.report RESULTS.json

Results as tables, which are Markdown and also read well in a terminal.
"""

import json
import sys
from pathlib import Path


def table(header, rows):
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def kernels(results):
    rows, ceiling = results["kernels"], results["ceiling"]
    peers = [*dict.fromkeys(name for row in rows.values() for name in row["seconds"])][1:]

    def cells(moved, seconds):
        ours = seconds["tritonops"]
        yield from (f"{moved / 1e6:.0f}", f"{ours * 1e6:.1f}", f"{moved / ours / 1e9:.0f}")
        yield f"{moved / ours / ceiling:.0%}"
        for peer in peers:
            theirs = seconds.get(peer)
            yield f"{moved / theirs / 1e9:.0f} ({theirs / ours:.2f}x)" if theirs else ""

    return (
        f"Device time. A 1 GiB copy reaches {ceiling / 1e9:.0f} GB/s. "
        "A peer's column has its GB/s, and how many times as fast tritonops is.",
        ["case", "MB", "µs", "GB/s", "of copy", *peers],
        [[name, *cells(row["bytes"], row["seconds"])] for name, row in rows.items()],
    )


FIGURES = {  # each one's heading and format, and whether more is better
    "launches": ("launches", "d", False),
    "traffic": ("DRAM", ".2f", False),
    "requested": ("requested", ".2f", False),
    "coalescing": ("coalescing", ".2f", True),
    "request": ("B/request", ".0f", True),
    "instructions": ("instr./B", ".2f", False),
    "registers": ("registers", "d", False),
}


def shown(figures, key):
    return format(figures[key], FIGURES[key][1]) if key in (figures or ()) else "-"


def beside(peer):
    def table(results):
        rows = {n: row for n, row in results["counts"].items() if peer != "Liger" or peer in row}
        return (
            f"The simulator's counts for sm_90, as ours / {peer}'s. These are not GPU times.",
            ["case", *(heading for heading, _, _ in FIGURES.values())],
            [
                [name, *(f"{shown(row['sm_90'], k)} / {shown(row.get(peer), k)}" for k in FIGURES)]
                for name, row in rows.items()
            ],
        )

    return table


def contest(results):
    rows = []
    for key, (heading, _, more_is_better) in FIGURES.items():
        margin = 1.01 if key in ("launches", "traffic") else 1.25
        ratios = {
            name: (row["sm_90"][key] / row["torch.compile"][key]) ** (1 if more_is_better else -1)
            for name, row in results["counts"].items()
            if key in row.get("torch.compile", ())
        }
        ahead, behind = (sum(r**sign > margin for r in ratios.values()) for sign in (1, -1))
        rows.append([heading, ahead, len(ratios) - ahead - behind, behind])
    caption = (
        "Cases in which either leads: by 1% in launches and DRAM bytes, and by 25% in the rest."
    )
    return caption, ["count", "tritonops", "neither", "torch.compile"], rows


def multiples(results):
    columns = ["eager", "torch.compile", "Liger", "sm_90"]

    def cell(row, who):
        return f"{row[who]['multiples']:.2f} in {row[who]['launches']}" if who in row else "-"

    return (
        "DRAM bytes forward and backward, in multiples of the bfloat16 input's, and launches.",
        ["function", *columns[:-1], "tritonops"],
        [
            [name, *(cell(row, who) for who in columns)]
            for name, row in results["counts"].items()
            if "multiples" in row["sm_90"]
        ],
    )


def steps(results):
    def cell(row, way):
        return (
            f"{row[way]['bytes'] / 1e9:.1f} / {row[way]['peak'] / 1e9:.1f}" if way in row else "-"
        )

    ways = ["eager", "Liger", "fuse_model"]
    return (
        "Counts for a bfloat16 training step on 4 x 2048 tokens, in GB: moved outside matmuls and "
        "attention / held at the peak beyond weights and their gradients.",
        ["model", *ways],
        [[name, *(cell(row, way) for way in ways)] for name, row in results["steps"].items()],
    )


def linear_loss(results):
    return (
        "Cross-entropy over a linear layer, in bfloat16. Peak memory at 8,192 tokens and at ten "
        "times as many is over the size of 8,192 tokens' logits, beyond inputs, gradients and a "
        "float32 copy of the weight. Errors are relative, against float64.",
        ["through", "peak", "tenfold", "loss error", "input's gradient", "weight's gradient"],
        [
            [
                who,
                *(f"{row[key]:.3f}" if key in row else "-" for key in ("peak", "tenfold")),
                *(f"{error:.1e}" for error in row["errors"]),
            ]
            for who, row in results["linear loss"].items()
        ],
    )


def amd(results):
    return (
        "Our counts for gfx942, where a request is at most 1,024 bytes.",
        ["case", *(heading for heading, _, _ in FIGURES.values())],
        [
            [name, *(shown(row.get("gfx942"), k) for k in FIGURES)]
            for name, row in results["counts"].items()
        ],
    )


def host(results):
    note = "" if results["gpu"] else " Launches are stubbed out, and PyTorch runs on the CPU."
    rows = results["host"].items()
    return (
        "Host time of a call. The ratio is to `add`, with gradients where the call has them, or "
        "for a list to `torch._foreach_mul_`, and for AdamW "
        "to PyTorch's with `fused=True`. Without the router, it is to a plain Triton "
        f"launch.{note}",
        ["call", "µs", "ratio"],
        [[name, f"{row['seconds'] * 1e6:.1f}", f"{row['ratio']:.2f}"] for name, row in rows],
    )


def recorder(results):
    rows = [[name, f"{row['ratio']:.2f}"] for name, row in results["recorder"].items()]
    caption = "Host time of fused code, over the same code's in plain PyTorch unless it says."
    return caption, ["work", "ratio"], rows


def first_call(results):
    rows = [[name, f"{row['seconds']:.1f}"] for name, row in results["first call"].items()]
    return (
        "The first call, with cold caches: of a GELU, or of a small Llama.",
        ["through", "s"],
        rows,
    )


def training(results):
    return (
        "A bfloat16 training step of four layers on 16 x 1024 tokens.",
        ["model", "ms", "first loss", "tenth loss"],
        [
            [name, f"{row['seconds'] * 1e3:.1f}", *(f"{loss:.3f}" for loss in row["losses"])]
            for name, row in results["training"].items()
        ],
    )


TABLES = [
    ("kernels", kernels),
    ("steps", steps),
    ("linear loss", linear_loss),
    ("host", host),
    ("recorder", recorder),
    ("first call", first_call),
    ("training", training),
    *(
        ("counts", make)
        for make in (multiples, contest, beside("torch.compile"), beside("Liger"), amd)
    ),
]


def text(results, tables=TABLES):
    parts = [f"{results['gpu'] or 'No GPU'}, {results['software']}, {results['date']}."]
    for caption, header, rows in (make(results) for key, make in tables if key in results):
        parts += [caption, table(header, rows)] if rows else []
    return "\n\n".join(parts)


FUNCTIONS = ["RMSNorm, 32768 x 128", "LayerNorm, 4096 x 768", "softmax, rows of 50257"]
FUNCTIONS += ["causal softmax with dropout", "cross_entropy, 50257 classes"]
# The rows that a user decides by. A table that is not named here is kept whole.
SUMMARY = {
    "kernels": FUNCTIONS,
    "counts": FUNCTIONS,
    "linear loss": ["eager", "torch.compile", "Liger", "tritonops"],
    "host": [
        "add",
        "add, through the switch",
        "a user's op, without the router",
        "fused gelu",
        "AdamW's step",
    ],
    "first call": ["tritonops.fuse", "torch.compile", "fuse_model, a step of 32 layers"],
}


def summary(results):
    chosen = {
        key: {name: results[key][name] for name in names if name in results[key]}
        for key, names in SUMMARY.items()
        if key in results
    }
    return text(
        results | chosen,
        [(key, make) for key, make in TABLES if key != "counts" or make is multiples],
    )


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())))
