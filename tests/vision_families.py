"""usage: python -m tests.vision_families [NAME ...]

Trains a small model of each of timm's architectures for a step, plain and fused. Prints a line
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
UNTRAINABLE = set()  # the only families that `outcome_or_skip` may skip


def names():
    if not find_spec("timm"):
        return []
    import timm

    return timm.list_modules()


@functools.cache
def small_model(family):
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
    return {"result": result.detach(), **grads}, dict(model.named_buffers())


def differing_buffers(found, expected):
    """Apart from the gradients, whose allowance for noise a large buffer would raise."""
    floats = {name: x for name, x in expected.items() if x.is_floating_point()}
    integers = expected.keys() - floats.keys()
    differing = [name for name in integers if not torch.equal(found[name], expected[name])]
    return differing + (differing_gradients(found, floats, 1e-5) if floats else [])


def model_and_images(name, size, **options):
    """In float64, since batch norms over a few numbers blow rounding up."""
    import timm

    model = timm.create_model(name, num_classes=8, **options).to(DEVICE, torch.float64)
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # our masks are not ATen's
            module.p = 0.0
        if hasattr(module, "drop_rate"):  # for `F.dropout`
            module.drop_rate = 0.0
    size = size or model.default_cfg["input_size"][1]
    return model, torch.randn(2, 3, size, size, dtype=torch.float64, device=DEVICE)


def plain_step(family):
    """With the first of these options and image sizes that the model takes."""
    weights, name = small_model(family)
    depths = [{"depth": 2}, {}] if weights > MOST_WEIGHTS else [{}]
    attempts = [(size, {"img_size": size}) for size in (32, 64)]
    attempts += [(size, {}) for size in (64, 56, 96, None)]  # 56 and 96 suit patches of 14 and 48
    for depth, (size, options) in itertools.product(depths, attempts):
        try:
            model, images = model_and_images(name, size, **depth, **options)
            grads, buffers = step(copy.deepcopy(model), images)
            # In timm 1.0.30, Swin V2 divides 0 by 0 on an image that shrinks to one pixel.
            assert grads["result"].isfinite().all(), "the plain model's result is not finite"
            return model, images, (grads, buffers)
        except Exception as error:
            failure = error
    raise failure


def outcome(family):
    torch.manual_seed(0)
    try:
        model, images, (expected_grads, expected_buffers) = plain_step(family)
    except Exception as error:
        raise Untrainable(repr(error)[:200]) from error
    report = tritonops.fuse_model(model)
    with launches(any_number=True) as seen:
        grads, buffers = step(model, images)
    differing = differing_gradients(grads, expected_grads, 1e-5)
    differing += differing_buffers(buffers, expected_buffers)
    calls = {"fused": report.fused.total(), "left": report.left.total(), "launches": len(seen)}
    return {
        "model": small_model(family)[1],
        "matches": not differing,
        "differing": differing,
        **calls,
    }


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
