"""Exporting a run's model: convert it, check it, and only then write it and its card."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedkeel.core.atomic_files import replacing
from fedkeel.core.options import nearest
from fedkeel.core.phrases import printable
from fedkeel.core.torch_settings import plain_modes
from fedkeel.errors import Error, ModelError
from fedkeel.exports.card import UNFINISHED, model_card
from fedkeel.exports.formats import Converted, Format
from fedkeel.exports.run_facts import RunFacts
from fedkeel.exports.to_coreml import CoreMl
from fedkeel.exports.to_device import Device
from fedkeel.exports.to_onnx import Onnx
from fedkeel.prediction.predictor import Predictor

FORMATS: dict[str, Format] = {format.name: format for format in (Onnx(), CoreMl(), Device())}


@dataclass(frozen=True)
class Exported:
    """`checked` says how the model was checked."""

    model: Path
    card: Path
    checked: str
    warnings: list[str]


def export(run: RunFacts, predictor: Predictor, module: nn.Module, name: str, out: Path, overwrite: bool) -> Exported:
    if (format := FORMATS.get(name)) is None:
        raise Error(f"The format cannot be {name!r}. Choose {' or '.join(FORMATS)}.{nearest(name, list(FORMATS))}")
    if predictor.structured:
        raise ModelError(
            "An exported model takes one tensor, and this model takes batches that your own code makes. Pass "
            "result.model and such a batch to torch.onnx.export."
        )
    try:
        _check_name(out, format)
        out = out.resolve() if out.name in ("", "..") else out
        card = out.with_name(f"{out.name}.md")
        _check_free(format, out, card, overwrite)
        format.require_libraries()
        with tempfile.TemporaryDirectory() as folder, plain_modes():
            converted = format.convert(run, predictor, module, printable(out.name), Path(folder))
            page = model_card(run, converted, printable(out.name))
            # Converting takes a while, in which another program may have written there.
            _check_free(format, out, card, overwrite)
            _write_both(converted, out, page, card)
    except OSError as failure:
        raise Error(f"Cannot write {out}: {failure.strerror or failure}.") from None
    status = run.summary["status"]
    return Exported(out, card, converted.checked, [UNFINISHED[status]] if status in UNFINISHED else [])


def _check_name(out: Path, format: Format) -> None:
    remedy = f"end it in {format.suffix}" if format.suffix else "name a folder"
    for other in FORMATS.values():
        if out.suffix and out.suffix.lower() == other.suffix and other is not format:
            raise Error(f"{out} is a name for {other.title}. Use --format {other.name}, or {remedy}.")
    if format.is_folder and format.suffix and out.suffix != format.suffix:
        raise Error(f"{out} should end in {format.suffix}, as {format.title} needs.")
    if out.is_dir() and not format.is_folder:
        raise Error(f"{out} is a folder. Name a file, such as {out / f'model{format.suffix}'}.")


def _check_free(format: Format, out: Path, card: Path, overwrite: bool) -> None:
    for path, is_taken in ((out, format.is_taken(out)), (card, card.exists() or card.is_symlink())):
        if is_taken and not overwrite:
            raise Error(f"{path} exists. Choose another name, or replace it with --overwrite.")


def _write_both(converted: Converted, out: Path, page: str, card: Path) -> None:
    """The card is on the disk before the model and takes its name after it, so that a full disk changes neither."""
    with replacing(card) as partial:
        partial.write_text(page, "utf-8", newline="\n")
        converted.write(out)
