"""The one place that says how an optional part is installed."""


def install_command(extra: str) -> str:
    return f"pip install 'PATH/TO/fedkeel[{extra}]'"
