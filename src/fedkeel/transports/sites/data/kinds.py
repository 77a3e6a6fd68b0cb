"""Which kinds of data sites can hold."""

from typing import Any

from fedkeel.core.options import OptionError
from fedkeel.data.source import RowSource, Source
from fedkeel.data.sources.images import Images
from fedkeel.data.sources.table import Heart, Table
from fedkeel.transports.sites.data.arrays import ArrayHolding
from fedkeel.transports.sites.data.holding import Holding
from fedkeel.transports.sites.data.images import ImageHolding
from fedkeel.transports.sites.data.tables import TableHolding


def kind_of(source: Source) -> type[Holding[Any]]:
    if isinstance(source, Table | Heart):
        return TableHolding
    if isinstance(source, Images):
        return ImageHolding
    # A source that loads in its own way fits something to all clients' rows.
    if isinstance(source, RowSource) and type(source).load is RowSource.load:
        return ArrayHolding
    raise OptionError(
        f'data.name = "{source.name}"',
        "cannot be used across sites: a site holds tables, images, arrays, or rows from a function of its own.",
    )
