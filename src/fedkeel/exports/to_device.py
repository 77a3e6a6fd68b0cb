"""A folder for an app: the model's plan, the device runtime's sources, and an example that runs."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.config import catalogue
from fedkeel.config.conflicts import refuse
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.options import incompatible
from fedkeel.errors import Error, ModelError, blame
from fedkeel.exports.device_rows import rows_of_this_model
from fedkeel.exports.formats import Converted, Format
from fedkeel.exports.markdown import block, code
from fedkeel.exports.pipeline import Pipeline
from fedkeel.exports.run_facts import RunFacts
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.network import Network
from fedkeel.ondevice import library
from fedkeel.prediction.predictor import Predictor
from fedkeel.tasks.losses import LOSSES, Loss
from fedkeel.transports.devices import obstacles
from fedkeel.transports.devices.format import Plan, Request, write_request
from fedkeel.transports.devices.planning import model_vector, plan_for, trial_error
from fedkeel.transports.devices.rows import row_form

SAMPLE_ROWS = 4

_SETTING = "--format device"
_INCLUDE = re.compile(rb'^#include "(\w+\.h)"', re.MULTILINE)


def sources() -> dict[str, bytes]:
    """By name, the runtime's own files, and those of the kernels' headers that they include."""
    own = (files("fedkeel.ondevice") / "runtime").iterdir()
    found = {file.name: file.read_bytes() for file in own if file.name.endswith((".c", ".h", ".mjs", ".md"))}
    while missing := {name.decode() for content in found.values() for name in _INCLUDE.findall(content)} - found.keys():
        found |= {name: (files("fedkeel.kernels.compiled") / name).read_bytes() for name in missing}
    return found


class Device(Format):
    name = "device"
    title = "the device runtime"
    suffix = ""
    is_folder = True
    libraries = ()

    def is_taken(self, out: Path) -> bool:
        if out.is_file():
            raise Error(f"{out} is a file. Name a folder.")
        return out.is_dir() and any(out.iterdir())

    def convert(
        self, run: RunFacts, predictor: Predictor, module: nn.Module, file_name: str, folder: Path
    ) -> Converted:
        _check_settings(run)
        pipeline = Pipeline(predictor, module, torch.float32, torch.float32, folder)
        network = Network(copy_module(module, share=False).train(), _loss(run))
        x, y = _sample(pipeline, network.loss)
        with blame(ModelError, "A trial step of training failed"):
            network.observe(x, y)
        plan = plan_for(network, SAMPLE_ROWS, row_form(predictor))
        request = Request(plan=plan.id, run=0, key=0, round=1, batch_size=2, epochs=1, lr=0.01)
        content = sources() | {
            "plan.bin": plan.content,
            "request.bin": write_request(request, model_vector(network).numpy()),
            "inputs.bin": x.numpy().astype("<f4").tobytes(),
            "targets.bin": y.numpy().astype("<f4" if y.is_floating_point() else "<i4").tobytes(),
        }
        content["README.md"] += "".join(f"\n{part}\n" for part in rows_of_this_model(plan, predictor)).encode()
        if predictor.preprocessing is not None:
            content["preprocessing.json"] = predictor.preprocessing.model_dump_json(indent=1).encode()
        checked = "This installation has no device runtime, so the plan was not run."
        if library.library() is not None:
            error = trial_error(plan, network)
            size = library.block_bytes(plan.content, content["request.bin"])
            checked = (
                f"On made-up rows the device runtime gave PyTorch's gradient, to within {error:.0e}. "
                f"A visit of FedAvg needs a block of {size:,} bytes, and none needs over "
                f"{library.block_bytes(plan.content):,}. It ran on this machine, and on no phone."
            )
        usage = list(_usage(plan))
        return Converted(pipeline, partial(_write, content), checked, {}, by_column=False, serving=[], usage=usage)


def _check_settings(run: RunFacts) -> None:
    """An algorithm of the user's own is not loaded for this. The server that runs it will check it."""
    name = str(run.settings.get("algorithm.name"))
    if (kind := catalogue.algorithms().get(name)) is not None:
        if not obstacles.has_device_step(kind):
            raise incompatible(_SETTING, name, obstacles.OTHER_ALGORITHM)
        refuse(obstacles.algorithm_obstacles(kind(), name, _SETTING))
    refuse(obstacles.obstacles(run.settings, _SETTING))


def _loss(run: RunFacts) -> Loss:
    name = run.summary.get("loss") or run.settings.get("model.loss")
    if name not in LOSSES:
        raise ModelError(
            "The device runtime cannot train this model: its loss is one of your own. Devices have "
            "cross_entropy, mse and bce, the first and last on logits."
        )
    return LOSSES[name]()


def _sample(pipeline: Pipeline, loss: Loss) -> tuple[Tensor, Tensor]:
    """Made-up rows, as the model takes them."""
    rng, shape = np.random.default_rng(0), pipeline.output_shape
    x = torch.from_numpy(rng.random((SAMPLE_ROWS, *pipeline.predictor.shapes.inputs), np.float32))
    if loss.name.startswith(("cross_entropy", "dice")):
        return x.to(pipeline.input_type), torch.from_numpy(rng.integers(min(shape), size=(SAMPLE_ROWS, *shape[1:])))
    return x.to(pipeline.input_type), torch.from_numpy(rng.integers(2, size=(SAMPLE_ROWS, *shape))).float()


def _usage(plan: Plan) -> Iterator[str]:
    yield "## A device's rows"
    yield (
        f"The plan is {code(f'{plan.id:016x}')}, and its loss is {code(plan.loss)}. It starts after any "
        "preprocessing. The folder's README.md lists the inputs and targets that an app has to make."
    )
    yield "## Training on a device"
    yield "See the folder's README.md. The trained weights are in `request.bin`, and the plan has only frozen ones."
    build = "cc -O3 example.c fedkeel.c -lm -o example"
    yield block([build, "./example plan.bin request.bin inputs.bin targets.bin reply.bin"], "sh")


def _write(content: dict[str, bytes], out: Path) -> None:
    """Other files in the folder are left alone, since it may be part of an app's sources."""
    for name, each in content.items():
        write_whole(out / name, each)
