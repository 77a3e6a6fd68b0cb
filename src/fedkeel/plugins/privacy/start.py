"""What a site does for privacy as it starts, and which client then answers for it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedkeel.config.experiment import Experiment
from fedkeel.core.options import IgnoredOption
from fedkeel.plugins.privacy.account import Account
from fedkeel.plugins.privacy.settings import Privacy
from fedkeel.transports.sites.client import SiteClient, SiteParts
from fedkeel.transports.sites.limits import Limits


def start_site(own: Experiment, runs: Path, limits: Limits) -> Callable[[SiteParts], SiteClient] | None:
    """What makes the site's client, if its own copy of the experiment is private."""
    privacy = own.plugins.get(Privacy.name)
    if limits.total_epsilon is not None and (not isinstance(privacy, Privacy) or privacy.is_central):
        raise IgnoredOption(
            "total_epsilon", 'would be ignored: a site counts only with privacy.at = "client" or privacy.unit = "row".'
        )
    account = Account(runs, own.round_settings.horizon, limits.total_epsilon)
    account.adopt_books()
    if not isinstance(privacy, Privacy):
        return None
    return partial(privacy.hidden.site_client, account)
