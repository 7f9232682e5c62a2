"""usage: python -m tests.vision_families [NAME ...]

Trains the smallest model of each of timm's architectures for a step, plain and fused. Prints a line
of JSON for each, and the totals.
"""

import copy
import functools
import itertools
import json
import sys
import warnings
from collections import Counter
from importlib.util import find_spec

import torch
from torch import nn
from torch.nn import functional as F

import tritonops
from tests.models import Untrainable, differing_gradients
from tests.support import DEVICE, launches

MOST_WEIGHTS = 30e6  # beyond which a model keeps only two of its layers, if it takes a depth
UNTRAINABLE = set()


def names():
    if not find_spec("timm"):
        return []
    import timm

    return timm.list_modules()


@functools.cache
def smallest(family):
    import timm

    def weights(name):
        with torch.device("meta"):
            return sum(x.numel() for x in timm.create_model(name, num_classes=8).parameters())

    # Names of few letters and small numbers tend to be small models, and building all takes long.
    words = "test", "atto", "femto", "pico", "nano", "xx", "tiny", "_t", "mini", "small", "_s"
    ranked = sorted(timm.list_models(module=family), key=lambda x: [w not in x for w in words])
    return min((weights(name), name) for name in ranked[:3])


def step(model, images):
    torch.manual_seed(0)
    result = model(images)
    F.cross_entropy(result.flatten(1), torch.arange(len(images), device=DEVICE)).backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    buffers = {name: x.double() for name, x in model.named_buffers()}
    return {"result": result.detach(), **grads, **buffers}


def model_and_images(name, side, **options):
    """In float64, since batch norms over a few numbers blow rounding up."""
    import timm

    model = timm.create_model(name, num_classes=8, **options).to(DEVICE, torch.float64)
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # our masks are not ATen's
            module.p = 0.0
        if hasattr(module, "drop_rate"):  # for `F.dropout`
            module.drop_rate = 0.0
    side = side or model.default_cfg["input_size"][1]
    return model, torch.randn(2, 3, side, side, dtype=torch.float64, device=DEVICE)


def plain_step(family):
    """With the first of these options and sides that the model takes."""
    weights, name = smallest(family)
    depths = [{"depth": 2}, {}] if weights > MOST_WEIGHTS else [{}]
    attempts = [(side, {"img_size": side}) for side in (32, 64)]
    attempts += [(side, {}) for side in (64, 56, 96, None)]  # a patch may be 14 or 48 wide
    for depth, (side, options) in itertools.product(depths, attempts):
        try:
            model, images = model_and_images(name, side, **depth, **options)
            return model, images, step(copy.deepcopy(model), images)
        except Exception as error:
            failure = error
    raise failure


def outcome(family):
    torch.manual_seed(0)
    try:
        model, images, expected = plain_step(family)
    except Exception as error:
        raise Untrainable(repr(error)[:200]) from error
    report = tritonops.fuse_model(model)
    with launches(any_number=True) as seen:
        differing = differing_gradients(step(model, images), expected, 1e-5)
    calls = {"fused": report.fused.total(), "left": report.left.total(), "launches": len(seen)}
    return {"model": smallest(family)[1], "matches": not differing, "differing": differing, **calls}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    totals = Counter()
    for family in sys.argv[1:] or names():
        try:
            found = outcome(family)
        except Untrainable:
            found = None
        except Exception as error:
            found = {"error": repr(error)[:300]}
        print(json.dumps([family, found]), flush=True)
        totals.update(["train"] * bool(found) + ["match"] * bool(found and found.get("matches")))
    print(dict(totals))
