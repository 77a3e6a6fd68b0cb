"""The page that `fedkeel deploy write` puts in each site's folder."""

from fedkeel.deployment.data_protection import FILE, general_page


def page() -> str:
    return f"{general_page()}\nEach site's folder has this page as `{FILE}`, with the settings of its deployment."
