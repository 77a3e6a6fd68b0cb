"""The model card: a page of Markdown on which someone can sign a model off, and start to serve it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import fedkeel
from fedkeel.core.phrases import counted
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.exports.card_inputs import inputs_and_outputs
from fedkeel.exports.explanation import explanation
from fedkeel.exports.formats import Converted
from fedkeel.exports.markdown import block, bullets, code, table, text
from fedkeel.exports.pipeline import Pipeline
from fedkeel.exports.run_facts import RunFacts
from fedkeel.metrics.final.wording import MAIN_SCORES, basis, named_scores, with_interval

_MOST_CLIENTS = 20
_MOST_CLASSES = 12
_MOST_REMARKS = 20
_LONGEST_VALUE = 200

UNFINISHED = {
    "diverged": "The run diverged, and this is its last finite model.",
    "interrupted": "The run was interrupted, and this is the model that it had then.",
    "running": "The run has not ended, and this is the model of its last checkpoint.",
}


def model_card(run: RunFacts, converted: Converted, file_name: str) -> str:
    pipeline = converted.pipeline
    parts = [
        f"# Model card: {text(file_name)}",
        _opening(run, pipeline),
        converted.checked,
        *_data(run),
        *_scores(run),
        *explanation(run, pipeline),
        *_privacy(run, pipeline),
        *_limits(run, pipeline),
        *_findings(run),
        *(converted.usage or [*inputs_and_outputs(converted), "## Serving it", block(converted.serving, "python")]),
        *_settings(run),
    ]
    return "\n\n".join(parts) + "\n"


def _opening(run: RunFacts, pipeline: Pipeline) -> str:
    summary, fitted = run.summary, pipeline.predictor.preprocessing
    whose = f"Client {code(run.client)}'s own model" if run.client is not None else "A model"
    size = counted(sum(parameter.numel() for parameter in pipeline.module.parameters()), "parameter")
    target = f" that predicts {', '.join(map(code, fitted.targets))}" if isinstance(fitted, TableEncoding) else ""
    rounds = counted(summary.get("model_round") or summary.get("rounds", 0), "round")
    algorithm = code(run.without_folders(str(summary.get("algorithm"))))
    return f"{whose} of {size}{target}, after {rounds} of {algorithm}. Exported by fedkeel {fedkeel.__version__}."


def _data(run: RunFacts) -> Iterator[str]:
    yield "## Data"
    source = run.settings.get("data.path") or run.settings.get("data.name")
    clients = run.clients
    origin = _of_a_fleet if run.settings.get("engine.name") == "fleet" else _of_the_clients
    yield origin(run, code(run.without_folders(str(source))))
    if clients is not None and len(clients.ids) <= _MOST_CLIENTS:
        labels = clients.labels if len(clients.labels) <= _MOST_CLASSES else {}
        rows = (
            [text(name), *(f"{counts[i]:,}" for counts in (clients.rows, *labels.values()))]
            for i, name in enumerate(clients.ids)
        )
        yield table(["Client", "Training rows", *(f"Labelled {text(label)}" for label in labels)], rows)


def _of_the_clients(run: RunFacts, source: str) -> str:
    facts = [f"It comes from {source}"]
    if isinstance(count := run.summary.get("clients"), int):
        facts.append(f"and is held by {counted(count, 'client')}")
    if run.clients is not None:
        facts.append(f"with {counted(int(run.clients.rows.sum()), 'training row')} in all")
    digest = run.summary.get("data_sha256")
    return " ".join(facts) + "." + (f" Its hash is {code(digest)}." if digest else "")


def _of_a_fleet(run: RunFacts, source: str) -> str:
    count = run.summary.get("clients")
    met = f" The run met {counted(count, 'device')}." if isinstance(count, int) else ""
    digest = run.summary.get("data_sha256")
    return (
        f"Devices trained it on rows of their own, which the server never saw.{met} The server's own rows come from "
        f"{source}. Any scores are on those, and this run did not train on them."
    ) + (f" Their hash is {code(digest)}." if digest else "")


def _scores(run: RunFacts) -> Iterator[str]:
    yield "## Scores"
    scores = run.summary.get("scores") or {}
    final = {key: value for key, value in run.summary.get("final", {}).items() if isinstance(value, float)}
    if run.client is not None and (scores or final):
        yield "These are of all the clients' own models, each on its client's rows, and not of this one alone."
    if names := named_scores(scores):
        yield text(basis(scores, "test row"))
        yield table(["Score", "Value"], ([name, with_interval(scores, key)] for key, name in names.items()))
        yield from _score_tables(scores)
    elif final:
        yield "The run kept no intervals and no scores by site. `fedkeel evaluate` gives them for labelled files."
        yield table(["Score", "Value"], ([text(key.replace("_", " ")), f"{value:.4g}"] for key, value in final.items()))
    else:
        yield "The run has none. `fedkeel evaluate` scores it on labelled files."


def _score_tables(scores: Mapping[str, Any]) -> Iterator[str]:
    if 0 < len(confusion := scores.get("confusion", {})) <= _MOST_CLASSES:
        rows = ([text(true), *(f"{count:,}" for count in row.values())] for true, row in confusion.items())
        yield table(["True label", *(f"Predicted {text(label)}" for label in confusion)], rows)
    if by_site := scores.get("by_site"):
        names = named_scores(scores, MAIN_SCORES)
        sites = (
            [text(site), f"{own['rows']:,}", *(with_interval(own, key) for key in names)]
            for site, own in by_site.items()
        )
        yield table(["Site", "Test rows", *names.values()], sites)


def _privacy(run: RunFacts, pipeline: Pipeline) -> Iterator[str]:
    yield "## Privacy"
    plugins = run.plugins
    if run.is_private:
        spent = plugins.rows.get("epsilon")
        facts = ["It was trained with differential privacy." + (f" Epsilon is {text(spent)}." if spent else "")]
    else:
        facts = [
            "It was trained without differential privacy, so its weights can reveal something of the training rows."
        ]
    facts += [text(run.without_folders(note)) for note in plugins.notes]
    if plugins.hides_seed:
        facts.append(
            "Its noise follows from the run's seed, so there is no guarantee against someone who knows or guesses "
            "that. Train with `privacy.secret = true` before you publish a model."
        )
    if run.client is not None and run.settings.get("privacy.unit") != "row":
        facts.append("A client's own model is fitted to that client's rows, and no epsilon covers that.")
    if pipeline.predictor.preprocessing is not None and not run.settings.get("data.stated"):
        facts.append(
            "The model and this card hold the preprocessing: means, scales, labels, and any categories or characters, "
            "even those of a single row."
        )
    yield bullets(facts)


def _limits(run: RunFacts, pipeline: Pipeline) -> Iterator[str]:
    yield "## Limits"
    limits = [UNFINISHED[status]] if (status := run.summary["status"]) in UNFINISHED else []
    limits += [
        "Scores hold for rows like the test rows. Check it with `fedkeel evaluate` at a new site or at a later time.",
        "It answers as confidently as ever for inputs in another unit or far out of range. Only `predict` warns.",
    ]
    if isinstance(pipeline.predictor.preprocessing, TableEncoding) and not run.settings.get("data.subject"):
        limits.append("Rows were held out singly. If one person has several rows, the scores may be too good.")
    if run.settings.get("local.class_weight"):
        limits.append("Classes were weighted in training, so the probabilities overstate the rarer ones.")
    if run.summary.get("attack"):
        limits.append("Some clients in this run were simulated attackers.")
    yield bullets(limits)


def _findings(run: RunFacts) -> Iterator[str]:
    def remarks(title: str, lines: list[str]) -> Iterator[str]:
        if lines:
            yield f"## {title}"
            more = [f"And {len(lines) - _MOST_REMARKS:,} more."] if len(lines) > _MOST_REMARKS else []
            yield bullets([*(text(run.without_folders(line)) for line in lines[:_MOST_REMARKS]), *more])

    if (diagnosis := run.diagnosis) is not None:
        found = [
            f"{finding.title} ({'confirmed' if finding.confirmed else 'suspected'}). {finding.evidence}"
            for finding in diagnosis.findings
        ]
        yield from remarks("The doctor's findings", [*(found or ["It found no fault."]), *diagnosis.notes])
    yield from remarks("The run's warnings", [*run.summary.get("warnings", ()), *run.summary.get("data_notes", ())])


def _settings(run: RunFacts) -> Iterator[str]:
    tables = defaultdict(list)
    for dotted, value in run.settings.items():
        name, _, key = dotted.partition(".") if "." in dotted else ("", "", dotted)
        written = run.without_folders(json.dumps(value, ensure_ascii=False, default=str))
        if value != []:
            tables[name].append(code(f"{key} = {written if len(written) <= _LONGEST_VALUE else '...'}"))
    yield "## Settings"
    yield table(["Table", "Keys"], ([text(name), ", ".join(keys)] for name, keys in tables.items()))
