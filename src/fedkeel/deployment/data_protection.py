"""The page for a site's data-protection officer, which ends with what protects that site in its deployment."""

from importlib.resources import files

from fedkeel.config.experiment import Experiment
from fedkeel.config.tables import flatten

FILE = "DATA-PROTECTION.md"


def general_page() -> str:
    return (files("fedkeel.deployment") / "data-protection.md").read_text("utf-8")


def page_for(experiment: Experiment) -> str:
    settings = flatten(experiment.table())
    is_secure = settings.get("updates.secure")
    facts = [
        "Secure aggregation is **on**." if is_secure else "Secure aggregation is **off**: each answer is readable.",
        _privacy(settings),
    ]
    if settings.get("privacy.public_summaries"):
        facts.append("Summaries of the columns are sent exactly.")
    heading = "## This deployment\n\nAs `experiment.toml` stood when this folder was written:\n"
    return "\n".join([general_page(), heading, *(f"- {fact}" for fact in facts), ""])


def _privacy(settings: dict[str, object]) -> str:
    if "privacy.delta" not in settings:
        return "Differential privacy is **off**: nothing has noise."
    epsilon = settings.get("privacy.epsilon")
    budget = "no budget" if epsilon is None else f"epsilon {epsilon} for a run, at delta {settings['privacy.delta']}"
    if settings.get("privacy.unit") == "row":
        return f"Privacy for each {'person' if settings.get('data.subject') else 'row'} is **on**, with {budget}."
    if settings["privacy.at"] == "client":
        return f"Privacy is for the site as a whole, with {budget}. The site adds noise to each change to the model."
    return f"Privacy is for the site as a whole, with {budget}. **The coordinator adds it, and sees the exact change.**"
