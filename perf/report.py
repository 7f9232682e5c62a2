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
    def cell(figures):
        return " / ".join(f"{figures[key] / 1e9:.1f}" for key in ("bytes", "head", "peak"))

    ways = ["eager", "torch.compile", "Liger", "fuse_model"]
    return (
        "Counts for a bfloat16 training step on 4 x 2048 tokens, in GB: moved outside matmuls and "
        "attention / moved by the head's matmuls / held at the peak beyond weights and gradients.",
        ["model", *ways],
        [
            [name, *(cell(row[way]) if way in row else "-" for way in ways)]
            for name, row in results["steps"].items()
        ],
    )


def families(results):
    def cell(figures):
        return " / ".join(f"{figures[key] / 1e9:.2f}" for key in ("bytes", "peak"))

    ways = ["eager", "torch.compile", "fuse_model"]
    return (
        "Counts for a training step under bfloat16 autocast, in GB: moved outside matmuls, "
        "convolutions and attention / held at the peak. Host time is ours over eager's.",
        ["model", *ways, "host time"],
        [
            [
                name,
                *(cell(row[way]) if way in row else "-" for way in ways),
                f"{row['host']:.2f}" if "host" in row else "-",
            ]
            for name, row in results["families"].items()
        ],
    )


def limits(results):
    def cell(row, who):
        if who not in row:
            return "-"
        kernels, least = row[who]["kernels"], min(x["bytes"] for x in row.values())
        loads = row[who]["instructions"] / least, row[who]["bytes"] / least
        resident, busy = (min(x[key] for x in kernels) for key in ("resident", "busy"))
        spills = ", spills" * any(x["spills"] for x in kernels)
        return f"{loads[0]:.1f} / {loads[1]:.2f} / {resident} / {busy:.0%}{spills}"

    columns = ["torch.compile", "Liger", "sm_90", "gfx942"]
    return (
        "Limits at full size: machine instructions / bytes past the cache, both over the fewest "
        "bytes that anyone moves / programs resident / multiprocessors busy, both of the worst "
        "large launch. The last two columns are ours.",
        ["work", *columns],
        [
            [name, *(cell(row, who) for who in columns)]
            for name, row in results["limits"].items()
            if name not in results.get("steps", ())  # where a peer leaves some work to ATen
        ],
    )


def limits_by_kernel(results):
    keys = ["cache", "instructions", "special", "registers", "spills", "resident", "busy"]
    return (
        "Each large launch. Instructions and special functions are for each byte that it moves, "
        "and `cache` is those bytes over what a cache that forgets nothing would leave.",
        ["work", "who", "kernel", *keys, "tightest"],
        [
            [name, who, kernel["name"][:40], *(kernel[key] for key in keys), kernel["tightest"]]
            for name, row in results["limits"].items()
            for who, figures in row.items()
            for kernel in figures["kernels"]
        ],
    )


def peaks(results):
    ignored = results["ignored"]["matmul work"]["ratio"] if "ignored" in results else None
    return (
        "GB at the peak, for that Llama and those tokens: of the head and a loss in a user's own "
        "loop, and of a trainer's step."
        + (
            f" With 75% of targets ignored, the head does {ignored:.2f} of its matmul work."
            if ignored
            else ""
        ),
        ["work", "plain", "fuse_model", "ratio"],
        [
            [name, f"{plain / 1e9:.2f}", f"{fused / 1e9:.2f}", f"{fused / plain:.2f}"]
            for name, row in results["peaks"].items()
            if (plain := row.get("plain")) and (fused := row.get("fused"))
        ],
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


def timed_whole(row):
    seconds = row["seconds"]
    return f"{seconds * 1e3:.1f}", f"{row['tokens'] / seconds:,.0f}", f"{row['peak'] / 1e9:.2f}"


def training(results):
    return (
        "A bfloat16 training step with PyTorch's fused AdamW, host time included. The peak is "
        "beyond the weights and the optimiser's state.",
        ["model", "ms", "tokens/s", "peak GB", "first loss", "tenth loss"],
        [
            [name, *timed_whole(row), *(f"{loss:.3f}" for loss in row["losses"])]
            for name, row in sorted(results["training"].items())
        ],
    )


def head(results):
    return (
        "A bfloat16 head and its cross-entropy, forward and backward, host time included. The "
        "peak is beyond the input and the weight.",
        ["tokens x width", "ms", "tokens/s", "peak GB", "loss"],
        [
            [name, *timed_whole(row), f"{row['losses'][0]:.3f}"]
            for name, row in results["head"].items()
        ],
    )


TABLES = [
    ("training", training),
    ("head", head),
    ("kernels", kernels),
    ("steps", steps),
    ("peaks", peaks),
    ("families", families),
    ("limits", limits),
    ("limits", limits_by_kernel),
    ("linear loss", linear_loss),
    ("host", host),
    ("recorder", recorder),
    ("first call", first_call),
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
    "limits": [
        "swiglu, with backward bf16",
        "RMSNorm, 4096 x 2048",
        *FUNCTIONS[1:],
    ],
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
    def named(rows, names):
        """A timed row's label has its size, so it keeps its case's name apart."""
        labels = {row.get("case", label): label for label, row in rows.items()}
        return {labels[name]: rows[labels[name]] for name in names if name in labels}

    chosen = {key: named(results[key], names) for key, names in SUMMARY.items() if key in results}
    tables = [(key, make) for key, make in TABLES if key != "counts" or make is multiples]
    return text(results | chosen, [pair for pair in tables if pair[1] is not limits_by_kernel])


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())))
