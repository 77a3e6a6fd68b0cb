"""Settings that the doctor and `tune` print can be pasted."""

import shlex
import tomllib

from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedkeel.config.tables import read_tables, with_settings
from fedkeel.studies.settings import as_flags, written

SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e300, 1e300) | st.text(max_size=6)
GROUPS = st.lists(st.dictionaries(st.sampled_from(["ids", "epochs"]), SCALARS | st.lists(SCALARS)), max_size=2)


@given(SCALARS | st.lists(SCALARS, max_size=3) | GROUPS)
@example([{"fewer_rows_than": 12, "epochs": 1}])
@example(["St\xa0Mary's", "\x7f", "$(reboot)"])
@example("true")
@settings(max_examples=50)
def test_a_remedy_reads_back_as_it_was_from_a_shell_and_from_a_file(value):
    [flag], expected = as_flags({"clients.groups": value}), {"clients": {"groups": value}}
    assert flag.isprintable()
    assert with_settings(read_tables({}), shlex.split(flag)[1:]).values == expected
    assert tomllib.loads(written({"clients.groups": value})) == expected
