"""ONNX: nodes that read the columns, then the pipeline as PyTorch exports it, then the labels."""

import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import fedkeel
from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import ModelError
from fedkeel.exports.checking import Agreement, check
from fedkeel.exports.formats import Converted, Format, describe_outputs
from fedkeel.exports.inputs import Rows
from fedkeel.exports.pipeline import Pipeline, float_type
from fedkeel.exports.run_facts import RunFacts
from fedkeel.exports.table import Table
from fedkeel.exports.tracing import converting, trace
from fedkeel.prediction.predictor import Predictor

if TYPE_CHECKING:
    import onnx

OPSET = 20
"""The first that has regular expressions."""

NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_LARGEST_FILE = 2**31 - 2**24
_FATAL_ONLY = 4


class _NoKernel(ModelError):
    """onnxruntime does not have an operator for the type that it is given."""


class Onnx(Format):
    name = "onnx"
    title = "ONNX"
    suffix = ".onnx"
    libraries = "onnx", "onnxruntime", "onnxscript"

    def convert(
        self, run: RunFacts, predictor: Predictor, module: nn.Module, file_name: str, folder: Path
    ) -> Converted:
        # onnxruntime reports to Microsoft unless this is set before it starts.
        os.environ.setdefault(NO_TELEMETRY, "1")
        if (size := sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))) > _LARGEST_FILE:
            raise ModelError(f"The model's weights take {size / 1e9:.1f} GB, and one ONNX file holds at most 2 GB.")
        note = ""
        pipeline = Pipeline(predictor, module, float_type(module), torch.float64, folder)
        try:
            content, agreement = _checked(pipeline, module)
        except _NoKernel:
            if pipeline.dtype == torch.float32:
                raise
            pipeline = Pipeline(predictor, module, torch.float32, torch.float64, folder)
            content, agreement = _checked(pipeline, module)
            note = " It computes in float32, because onnxruntime lacks some of its operators in float64."
        return Converted(
            pipeline,
            partial(write_whole, content=content),
            f"Under onnxruntime it gave {agreement}.{note}",
            dict(zip(_output_names(pipeline), describe_outputs(pipeline, gives_labels=True), strict=False)),
            by_column=True,
            serving=_serving(pipeline, file_name),
        )


def _input_names(pipeline: Pipeline) -> list[str]:
    return list(pipeline.rows.columns) or [pipeline.encoder.name]


def _output_names(pipeline: Pipeline) -> list[str]:
    """A column may be called what an output usually is."""
    names = pipeline.output_names
    while set(names) & set(_input_names(pipeline)):
        names = [f"{name} (output)" for name in names]
    return names


def _checked(pipeline: Pipeline, module: nn.Module) -> tuple[bytes, Agreement]:
    program = trace(pipeline, Onnx.title)
    with converting(Onnx.title):
        squeeze = torch.ops.aten.squeeze
        own: dict[Any, Any] = dict.fromkeys((squeeze.default, squeeze.dim), _squeeze)
        exported = torch.onnx.export(program, opset_version=OPSET, verbose=False, custom_translation_table=own)
        assert exported is not None
        content: bytes = _assembled(pipeline, exported.model_proto).SerializeToString()
        session = _session(content)

    def run(rows: Rows, batch: slice) -> Any:
        given = rows.columns or {pipeline.encoder.name: rows.x.numpy()}
        with converting(Onnx.title):
            return session.run(None, {name: values[batch] for name, values in given.items()})

    return content, check(pipeline, module, run)


def _squeeze(x: Any, dim: int | None = None) -> Any:
    """The exporter's own translation fails on an axis longer than 1, and takes away the rows' axis for a single row."""
    from onnxscript import opset20

    named = range(len(x.shape)) if dim is None or not x.shape else [dim]
    axes: Any = [axis for axis in named if x.shape[axis] == 1]
    return opset20.Squeeze(x, axes) if axes else opset20.Identity(x)


def _session(content: bytes) -> Any:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    # In case the user's program started it before the variable was set.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except (errors.NotImplemented, errors.InvalidGraph) as failure:
        raise _NoKernel(f"The model was exported to ONNX, but onnxruntime cannot run it: {failure}") from None


def _assembled(pipeline: Pipeline, traced: "onnx.ModelProto") -> "onnx.ModelProto":
    import onnx

    from fedkeel.exports.onnx_columns import read_columns
    from fedkeel.exports.onnx_nodes import Nodes

    # No name that is made here can then be a column's.
    prefix = "_" * max(len(name) - len(name.lstrip("_")) + 1 for name in _input_names(pipeline))
    model = onnx.compose.add_prefix(traced, f"{prefix}model_", rename_functions=False, inplace=True)
    graph = model.graph
    _forget_sources(graph)
    before, after = Nodes(f"{prefix}input_"), Nodes(f"{prefix}output_")
    (x,) = graph.input
    if isinstance(pipeline.encoder, Table):
        inputs = read_columns(before, pipeline.encoder.fitted, x.name)
    else:
        before("Identity", pipeline.encoder.name, output=x.name)
        inputs = [_declared(pipeline.encoder.name, x)]

    outputs = [_declared(name, own) for name, own in zip(_output_names(pipeline), graph.output, strict=True)]
    sources = [own.name for own in graph.output]
    if (values := pipeline.class_values) is not None:
        sources[0] = after("Gather", values, sources[0])
        kind = outputs[0].type.tensor_type
        kind.elem_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        for side in values.shape[1:]:
            kind.shape.dim.add(dim_value=side)
    for source, output in zip(sources, outputs, strict=True):
        after("Identity", source, output=output.name)

    nodes = [*before.nodes, *graph.node, *after.nodes]
    constants = [*before.constants, *graph.initializer, *after.constants]
    whole = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "model", inputs, outputs, constants),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
        producer_name="fedkeel",
        producer_version=fedkeel.__version__,
    )
    if pipeline.predictor.classifies:
        onnx.helper.set_model_props(whole, {"labels": json.dumps(pipeline.labels)})
    return whole


def _declared(name: str, like: "onnx.ValueInfoProto") -> "onnx.ValueInfoProto":
    value = type(like)(name=name, type=like.type)
    value.type.tensor_type.shape.dim[0].dim_param = "rows"
    return value


def _forget_sources(graph: "onnx.GraphProto") -> None:
    """The exporter notes each node's stack trace, with the paths and lines of the user's code."""
    parts: list[Any] = [graph, *graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_sources(attribute.g)


def _serving(pipeline: Pipeline, file_name: str) -> list[str]:
    encoder = pipeline.encoder
    if isinstance(encoder, Table):
        cells = [f"    {name!r}: np.array([{cell!r}])," for name, cell in encoder.usual_row.items()]
        lines, feed = ["columns = {", *cells, "}"], "columns"
    else:
        lines, feed = encoder.example, f"{{{encoder.name!r}: {encoder.name}}}"
    return [
        "import os",
        f"os.environ[{NO_TELEMETRY!r}] = '1'  # Otherwise onnxruntime reports its use to Microsoft.",
        "import numpy as np",
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({file_name!r})",
        *lines,
        f"[{', '.join(pipeline.output_names)}] = session.run(None, {feed})",
    ]
