"""usage: python -m perf.report RESULTS.json

Results as tables, which are Markdown and also read well in a terminal. `text` has every figure, and
`summary` the rows that the manual shows. In a partial run any figure may be absent.
"""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self):
        cells = [self.header, *([str(cell) for cell in row] for row in self.rows)]
        first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
        lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells]
        lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{self.caption}\n\n{grid}"


def cells(row, columns, cell):
    """`cell` of each column's figures, or a dash where the row has none."""
    return [cell(row[column]) if column in row else "-" for column in columns]


def gigabytes(figures, keys, digits):
    return " / ".join(f"{figures[key] / 1e9:.{digits}f}" for key in keys)


def copy_bandwidth(results):
    """Bytes a second of a large device-to-device copy, or None if it was not timed."""
    if "copy" not in results:
        return None
    copy = results["copy"]["1 GiB"]
    return copy["bytes"] / copy["seconds"]


def kernels(results):
    rows = {name: row for name, row in results["kernels"].items() if "tritonops" in row["seconds"]}
    timed = dict.fromkeys(who for row in rows.values() for who in row["seconds"])
    peers = [who for who in timed if who != "tritonops"]
    ceiling = copy_bandwidth(results)

    def line(name, moved, seconds):
        ours = seconds["tritonops"]
        share = f"{moved / ours / ceiling:.0%}" if ceiling else "-"
        own = [f"{moved / 1e6:.0f}", f"{ours * 1e6:.1f}", f"{moved / ours / 1e9:.0f}", share]
        theirs = cells(seconds, peers, lambda s: f"{moved / s / 1e9:.0f} ({s / ours:.2f}x)")
        return [name, *own, *theirs]

    caption = "A peer's cell is its GB/s and, in brackets, its time divided by ours."
    if ceiling:
        caption += f" A 1 GiB copy reaches {ceiling / 1e9:.0f} GB/s."
    return Table(
        "Device time of kernels",
        caption,
        ["case", "MB", "µs", "GB/s", "of copy", *peers],
        [line(name, row["bytes"], row["seconds"]) for name, row in rows.items()],
    )


class Count(NamedTuple):
    heading: str
    format: str
    more_is_better: bool = False


COUNTS = {
    "launches": Count("launches", "d"),
    "traffic": Count("DRAM", ".2f"),
    "requested": Count("requested", ".2f"),
    "coalescing": Count("coalescing", ".2f", more_is_better=True),
    "request": Count("B/request", ".0f", more_is_better=True),
    "instructions": Count("instr./B", ".2f"),
    "registers": Count("registers", "d"),
}
COUNT_HEADINGS = [count.heading for count in COUNTS.values()]


def shown(row, who, key):
    figures = row.get(who, {})
    return format(figures[key], COUNTS[key].format) if key in figures else "-"


def counts_beside(peer, results):
    def line(name, row):
        return [name, *(f"{shown(row, 'sm_90', k)} / {shown(row, peer, k)}" for k in COUNTS)]

    # Every case is in torch.compile's table, so that all of our own counts are printed once.
    who = "sm_90" if peer == "torch.compile" else peer
    return Table(
        f"Counts beside {peer}'s",
        f"Each cell is our count for sm_90 / {peer}'s. These are not GPU times. `DRAM` and "
        "`requested` are bytes, as multiples of the least that the case needs, and `launches` "
        "includes PyTorch's own. Coalescing, `B/request` and registers are the worst launch's.",
        ["case", *COUNT_HEADINGS],
        [line(name, row) for name, row in results["counts"].items() if who in row],
    )


def counts_for_amd(results):
    return Table(
        "Counts for gfx942",
        "These are our kernels' counts. On this target a request is at most 1,024 bytes.",
        ["case", *COUNT_HEADINGS],
        [
            [name, *(shown(row, "gfx942", key) for key in COUNTS)]
            for name, row in results["counts"].items()
            if "gfx942" in row
        ],
    )


def leads(results):
    rows = []
    for key, count in COUNTS.items():
        margin = 1.01 if key in ("launches", "traffic") else 1.25
        ratios = [
            row["sm_90"][key] / row["torch.compile"][key]
            for row in results["counts"].values()
            if key in row.get("sm_90", ()) and key in row.get("torch.compile", ())
        ]
        higher = sum(ratio > margin for ratio in ratios)
        lower = sum(1 / ratio > margin for ratio in ratios)
        ahead, behind = (higher, lower) if count.more_is_better else (lower, higher)
        if ratios:
            rows.append([count.heading, ahead, len(ratios) - ahead - behind, behind])
    return Table(
        "Who leads in each count",
        "The number of cases in which each leads, by 1% in launches and DRAM bytes or by 25% in "
        "the other counts.",
        ["count", "tritonops", "neither", "torch.compile"],
        rows,
    )


def row_kernels(results):
    def cell(figures):
        return f"{figures['multiples']:.2f} / {figures['launches']}"

    peers = ["eager", "torch.compile", "Liger"]
    return Table(
        "Norms, softmaxes and losses",
        "Counts for the forward and backward pass together. Each cell is the DRAM bytes moved, as "
        "a multiple of the bfloat16 input's size / the number of launches.",
        ["function", *peers, "tritonops"],
        [
            [name, *cells(row, [*peers, "sm_90"], cell)]
            for name, row in results["counts"].items()
            if any("multiples" in figures for figures in row.values())
        ],
    )


def steps(results):
    ways = ["eager", "torch.compile", "Liger", "fuse_model"]
    cell = partial(gigabytes, keys=["bytes", "head", "peak"], digits=1)
    return Table(
        "Language models",
        "Counts for a bfloat16 training step on 4 x 2048 tokens. Each cell is the GB moved outside "
        "matmuls and attention / the GB moved by the output head's matmuls / the peak GB beyond "
        "weights and gradients.",
        ["model", *ways],
        [[name, *cells(row, ways, cell)] for name, row in results["steps"].items()],
    )


def families(results):
    ways = ["eager", "torch.compile", "fuse_model"]
    cell = partial(gigabytes, keys=["bytes", "peak"], digits=2)
    return Table(
        "Other models",
        "Counts for a training step under bfloat16 autocast. Each cell is the GB moved outside "
        "matmuls, convolutions and attention / the peak GB. The last column is the host time of "
        "`fuse_model` divided by eager's.",
        ["model", *ways, "host time"],
        [
            [name, *cells(row, ways, cell), *cells(row, ["host"], "{:.2f}".format)]
            for name, row in results["families"].items()
        ],
    )


def instructions_of_steps(key, results):
    def line(name, row):
        counted = {way: x for way, x in row.items() if way != "host" and "instructions" in x}
        ours, compiled = (
            counted.get(way, {}).get("by size", {}) for way in ("fuse_model", "torch.compile")
        )
        ratios = [total / compiled[size] for size, total in ours.items() if size in compiled]
        own = cells(counted, ways, lambda x: f"{x['instructions'] / 1e9:.0f} / {x['most a byte']}")
        return [name, *own, f"{max(ratios):.2f}" if ratios else "-"]

    ways = ["torch.compile", "Liger", "fuse_model"]
    return Table(
        "Instructions of a step",
        "Each cell is the billions of instructions in Triton kernels / the most per byte in a "
        "launch of over 8 MB. ATen is not counted, to which Liger Kernel leaves much, as does "
        "torch.compile under checkpoints. For the last "
        "column, launches are grouped by their pass and the size of their largest tensor. It is "
        "the highest ratio of our instructions to torch.compile's in a group.",
        ["model", *ways, "worst group"],
        [line(name, row) for name, row in results[key].items()],
    )


def limits(results):
    def line(name, row):
        least = min(figures["bytes"] for figures in row.values())

        def cell(figures):
            resident = min(kernel["resident"] for kernel in figures["kernels"])
            busy = min(kernel["busy"] for kernel in figures["kernels"])
            loads = f"{figures['instructions'] / least:.1f} / {figures['bytes'] / least:.2f}"
            spills = any(kernel["spills"] for kernel in figures["kernels"])
            return f"{loads} / {resident} / {busy:.0%}" + (", spills" if spills else "")

        return [name, *cells(row, ["torch.compile", "Liger", "sm_90", "gfx942"], cell)]

    return Table(
        "Instructions and occupancy",
        "Counts at full size. Each cell is the machine instructions per byte / the bytes that miss "
        "the cache / the programs resident on a multiprocessor / the share of multiprocessors that "
        "are busy. The first two are divided by the fewest bytes that any column moves. The last "
        "two are those of the worst large launch.",
        ["work", "torch.compile", "Liger", "tritonops, sm_90", "tritonops, gfx942"],
        [
            line(name, row)
            for name, row in results["limits"].items()
            if name not in results.get("steps", ())  # where a peer leaves some work to ATen
        ],
    )


def limits_by_kernel(results):
    keys = ["cache", "instructions", "special", "registers", "spills", "resident", "busy"]
    return Table(
        "Limits of each large launch",
        "Instructions and special functions are per byte that the launch moves. `cache` is those "
        "bytes divided by what it would move with an unlimited cache.",
        ["work", "who", "kernel", *keys, "tightest"],
        [
            [name, who, kernel["name"][:40], *(kernel[key] for key in keys), kernel["tightest"]]
            for name, row in results["limits"].items()
            for who, figures in row.items()
            for kernel in figures["kernels"]
        ],
    )


def peaks(results):
    def line(name, row):
        sizes = cells(row, ["plain", "fused"], lambda peak: f"{peak / 1e9:.2f}")
        has_both = "plain" in row and "fused" in row
        return [name, *sizes, f"{row['fused'] / row['plain']:.2f}" if has_both else "-"]

    caption = (
        "Peak GB for Llama 3.2 1B on 4 x 2048 tokens, either of the output head and a loss written "
        "in plain PyTorch, or of a whole step of a TRL trainer."
    )
    if "ignored" in results:
        share = results["ignored"]["matmul work"]["ratio"]
        caption += (
            f" When 75% of targets are ignored, the head does {share:.0%} of its matmul work."
        )
    return Table(
        "Heads and trainers",
        caption,
        ["work", "plain", "fuse_model", "ratio"],
        [line(name, row) for name, row in results["peaks"].items()],
    )


TILED = "Liger, tiled"


def long_context(results):
    ways = ["eager", "torch.compile", "Liger", TILED, "fuse_model"]

    def line(name, row):
        def cell(figures):
            peak = f"{figures['peak'] / 1e9:.2f}"
            plain = row.get("eager", {}).get("products")
            return f"{peak} / {figures['products'] / plain:.2f}" if plain else peak

        return [name, *cells(row, ways, cell)]

    return Table(
        "Long context",
        "Counts for a checkpointed bfloat16 step on one sequence, and for CLIP's loss alone in "
        "float32. Each cell is the peak GB beyond weights and gradients / the layers' matmul work "
        "over eager's. `Liger, tiled` has Liger Kernel's tiled MLP on too.",
        ["work", *ways],
        [line(name, row) for name, row in results["long context"].items()],
    )


def each_token(results):
    ways = ["eager", "Liger", TILED, "fuse_model, no `chunk`", "fuse_model"]
    rows = results["each token"]
    lines = [
        [f"KB a token, {name}", *cells(row, ways, lambda x: f"{x['bytes'] / 1e3:,.0f}")]
        for name, row in rows.items()
    ]
    if "QLoRA" in rows:
        fitting = cells(rows["QLoRA"], ways, lambda x: f"{x['tokens']:,}")
        lines.append(["tokens in 22 GB, QLoRA", *fitting])
    return Table(
        "Each further token",
        "Llama 3.1 8B with checkpoints whose inputs are offloaded, and adapters of rank 32 on all "
        'linear layers. Under QLoRA `fuse_model` has `chunk="mlp"`. The slope is between the peaks '
        "of two layers at two lengths. The 22 GB also hold all 32 layers' weights, and the "
        "adapters' gradients and AdamW state.",
        ["figure", *ways],
        lines,
    )


def linear_loss(results):
    def line(who, row):
        sizes = cells(row, ["peak", "tenfold"], "{:.3f}".format)
        return [who, *sizes, *(f"{error:.1e}" for error in row["errors"])]

    return Table(
        "Cross-entropy over a linear layer",
        "Peak memory in bfloat16, as a multiple of the size of 8,192 tokens' logits. It leaves out "
        "the inputs, their gradients and a float32 copy of the weight, so it is negative without "
        "that copy. The last three columns are relative errors against float64.",
        ["through", "8,192 tokens", "81,920 tokens", "loss", "input gradient", "weight gradient"],
        [line(who, row) for who, row in results["linear loss"].items()],
    )


def host(results):
    caption = (
        "The ratio is to PyTorch's `add`, with gradients where the call has them. For a list it is "
        "to `torch._foreach_mul_`, for AdamW to PyTorch's with `fused=True`, and without the C++ "
        "fast path to a plain Triton launch."
    )
    if not results["gpu"]:
        caption += " Our launches are stubbed out, and PyTorch runs on the CPU."
    return Table(
        "Host time of a call",
        caption,
        ["call", "µs", "ratio"],
        [
            [name, f"{row['seconds'] * 1e6:.1f}", f"{row['ratio']:.2f}"]
            for name, row in results["host"].items()
        ],
    )


def recorder(results):
    return Table(
        "Host time of fused code",
        "The ratio is to the same code in plain PyTorch, unless the row names another baseline.",
        ["work", "ratio"],
        [[name, f"{row['ratio']:.2f}"] for name, row in results["recorder"].items()],
    )


def first_call(results):
    return Table(
        "The first call",
        "Seconds in a new process, `fuse_model` included, for a narrow Llama. A cold "
        "start has only the C++ module, and a restart has all that the cold start left on disk.",
        ["work", "cold", "restart", "plain PyTorch"],
        [
            [name, *cells(row["seconds"], ["cold", "restart", "plain"], "{:.2f}".format)]
            for name, row in results["first call"].items()
        ],
    )


def speed_and_peak(row):
    seconds = row["seconds"]
    return f"{seconds * 1e3:.1f}", f"{row['tokens'] / seconds:,.0f}", f"{row['peak'] / 1e9:.2f}"


def training(results):
    return Table(
        "Time of a training step",
        "A bfloat16 training step with PyTorch's fused AdamW, host time included. The peak is "
        "beyond the weights and the optimiser's state.",
        ["model", "ms", "tokens/s", "peak GB", "first loss", "tenth loss"],
        [
            [name, *speed_and_peak(row), *(f"{loss:.3f}" for loss in row["losses"])]
            for name, row in sorted(results["training"].items())
        ],
    )


def head(results):
    return Table(
        "Time of a head and its loss",
        "A bfloat16 head and its cross-entropy, forward and backward, host time included. The "
        "peak is beyond the input and the weight.",
        ["tokens x width", "ms", "tokens/s", "peak GB", "loss"],
        [
            [name, *speed_and_peak(row), f"{row['losses'][0]:.3f}"]
            for name, row in results["head"].items()
        ],
    )


# Each table's key in the results, and the function that makes it.
MAIN_TABLES = [
    ("training", training),
    ("head", head),
    ("kernels", kernels),
    ("steps", steps),
    ("families", families),
    ("peaks", peaks),
    ("long context", long_context),
    ("each token", each_token),
    ("linear loss", linear_loss),
    ("counts", row_kernels),
    ("limits", limits),
    ("recorder", recorder),
    ("host", host),
    ("first call", first_call),
]
DETAIL_TABLES = [
    ("steps", partial(instructions_of_steps, "steps")),
    ("families", partial(instructions_of_steps, "families")),
    ("limits", limits_by_kernel),
    ("counts", leads),
    ("counts", partial(counts_beside, "torch.compile")),
    ("counts", partial(counts_beside, "Liger")),
    ("counts", counts_for_amd),
]


def text(results, makers=(*MAIN_TABLES, *DETAIL_TABLES)):
    heading = f"{results['gpu'] or 'No GPU'}, {results['software']}, {results['date']}."
    tables = [make(results) for key, make in makers if key in results]
    return "\n\n".join([heading, *(str(table) for table in tables if table.rows)])


ROW_KERNELS = [
    "RMSNorm, 4096 x 2048",
    "LayerNorm, 4096 x 768",
    "causal softmax with dropout",
    "cross_entropy, 50257 classes",
]
# The rows that a user decides by, losses included. A table that is not named here is kept whole.
SUMMARY = {
    "kernels": [
        *ROW_KERNELS,
        "gated norm, 4096 x 1536",
        "softmax, rows of 50257",
        "swiglu, with backward bf16",
        "llama rope, with backward bf16",
        "gpt2 mul f32",
        "gelu bf16",
        "row broadcast 1000 bf16",
        "llama rotate_half cat bf16",
        "transposed copy bf16",
        "diag_fill 16x16 f32",
        "batch_diag f32",
        "triu_ f32",
        "gpt2 AdamW f32",
    ],
    "steps": [
        "Llama 3.2 1B",
        "Qwen3 0.6B",
        "Gemma 2B",
        "GPT-2",
        "Llama 3.2 1B, LoRA",
        "Llama 3.2 1B, checkpointed",
        "Llama 3.2 1B, autocast",
    ],
    "families": [
        "ResNet-50, channels last",
        "ConvNeXt-T",
        "ViT-B",
        "UNet",
        "DiT",
        "Swin-T",
        "Whisper",
        "graph attention",
        "mixture of experts",
        "float8 Llama",
    ],
    "peaks": [
        "head and loss: cross-entropy",
        "head and loss: distillation",
        "TRL's SFT",
        "TRL's SFT, QLoRA",
        'TRL\'s SFT, QLoRA, `chunk="mlp"`',
        "TRL's SFT, checkpointed, 4 x 8192 tokens",
    ],
    "long context": [
        "Llama 3.2 1B, 8,192 tokens",
        "Llama 3.2 1B, 32,768 tokens",
        "Qwen3 0.6B, 8,192 tokens",
        "Qwen3 0.6B, 32,768 tokens",
        "Gemma 2B, 32,768 tokens",
        "CLIP's loss, batch of 8,192",
    ],
    "linear loss": ["eager", "torch.compile", "Liger", "tritonops"],
    "counts": ROW_KERNELS,
    "limits": [
        "RMSNorm, 32768 x 2048",
        "LayerNorm, 65536 x 768",
        "softmax, 2048 x 50257",
        "causal softmax with dropout, 256 x 512 x 512",
        "cross_entropy, 2048 x 50257",
    ],
    "recorder": [
        "a training step: Llama",
        "a training step: GPT-2",
        "a training step: Llama, checkpointed",
        "a step at a new length: Llama",
        "a step in which nothing fuses",
        "a decoded token: Llama",
        "a decoded token: Llama, with a static cache",
        "fuse: SwiGLU",
    ],
    "host": ["add", "add, through the switch", "AdamW's step"],
    "first call": [
        "building the C++ module",
        "a training step of 4 layers",
        "48 calls of `generate`",
    ],
}


def selection(results):
    """With only the rows that `SUMMARY` names."""

    def named(rows, names):
        """A timed kernel's label has the size that was timed, so it is found by its case."""
        labels = {row.get("case", label): label for label, row in rows.items()}
        return {labels[name]: rows[labels[name]] for name in names if name in labels}

    chosen = {key: named(results[key], names) for key, names in SUMMARY.items() if key in results}
    return results | chosen


def summary(results):
    return text(selection(results), MAIN_TABLES)


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())))
