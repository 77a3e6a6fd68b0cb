"""Core ML. Only Apple's systems can run it, so what is checked is the graph that it is converted from."""

import json
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fedkeel
from fedkeel.exports.checking import check
from fedkeel.exports.formats import Converted, Format, describe_outputs
from fedkeel.exports.inputs import Rows
from fedkeel.exports.pipeline import Pipeline
from fedkeel.exports.run_facts import RunFacts
from fedkeel.exports.tracing import converting, trace
from fedkeel.prediction.predictor import Predictor

MOST_ROWS = 1024
"""Core ML needs a bound on a flexible shape."""


class CoreMl(Format):
    name = "coreml"
    title = "Core ML"
    suffix = ".mlpackage"
    is_folder = True
    libraries = ("coremltools",)

    def convert(
        self, run: RunFacts, predictor: Predictor, module: nn.Module, file_name: str, folder: Path
    ) -> Converted:
        pipeline = Pipeline(predictor, module, torch.float32, torch.float32, folder)
        program = trace(pipeline, self.title, MOST_ROWS)
        with converting(self.title):
            program = program.run_decompositions(_decompositions())
            graph = program.module()

        def answers(rows: Rows, batch: slice) -> Any:
            with converting(self.title), torch.no_grad():
                prediction, *others = (output.numpy() for output in graph(rows.x[batch]))
            values = pipeline.class_values
            return [prediction if values is None else values[prediction], *others]

        agreement = check(pipeline, module, answers)
        package = folder / f"model{self.suffix}"
        with converting(self.title):
            _convert(pipeline, program, package)
        name = pipeline.encoder.name
        return Converted(
            pipeline,
            partial(_put_in_place, package),
            f"It was converted to Core ML and never run, so test it on a Mac before you use it. The graph that it was "
            f"converted from gave {agreement}. It computes in float32, on up to {MOST_ROWS:,} rows at once.",
            dict(zip(pipeline.output_names, describe_outputs(pipeline, gives_labels=False), strict=False)),
            by_column=False,
            serving=[
                "import coremltools",
                "import numpy as np",
                "",
                f"model = coremltools.models.MLModel({file_name!r})",
                *pipeline.encoder.example,
                f"outputs = model.predict({{{name!r}: {name}}})",
            ],
        )


def _decompositions() -> dict[Any, Any]:
    """For the usual operators that coremltools lacks. Recurrent layers are unrolled."""
    aten, defaults = torch.ops.aten, torch.export.default_decompositions()
    recurrent = {layer: defaults[layer] for layer in (aten.lstm.input, aten.gru.input)}
    return recurrent | {aten.alias.default: torch.clone, aten.group_norm.default: _group_norm}


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    """coremltools' own needs a fixed number of rows."""
    size = math.prod(x.shape[1:]) // groups
    x = nn.functional.layer_norm(x.reshape(-1, groups, size), [size], eps=eps).reshape(-1, *x.shape[1:])
    by_channel = -1, *[1] * (x.dim() - 2)
    x = x if weight is None else x * weight.reshape(by_channel)
    return x if bias is None else x + bias.reshape(by_channel)


def _convert(pipeline: Pipeline, program: torch.export.ExportedProgram, package: Path) -> None:
    import coremltools

    x = pipeline.rows.x
    shape = coremltools.RangeDim(1, MOST_ROWS), *x.shape[1:]
    dtype = np.float32 if x.is_floating_point() else np.int32
    model = coremltools.convert(
        program,
        inputs=[coremltools.TensorType(pipeline.encoder.name, shape, dtype)],
        outputs=[coremltools.TensorType(name) for name in pipeline.output_names],
        minimum_deployment_target=coremltools.target.iOS17,
        # The default, float16, overflows on raw columns.
        compute_precision=coremltools.precision.FLOAT32,
        skip_model_load=True,
    )
    model.short_description = f"Exported by fedkeel {fedkeel.__version__}"
    if pipeline.predictor.classifies:
        model.user_defined_metadata["labels"] = json.dumps(pipeline.labels)
    model.save(str(package))


def _put_in_place(package: Path, path: Path) -> None:
    """A folder cannot replace another in one step, so an old one is moved aside, and deleted last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as beside:
        new = shutil.copytree(package, Path(beside, "new"))
        if path.exists():
            path.rename(Path(beside, "old"))
        new.rename(path)
