import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fedkeel
from fedkeel.data.contents import read_text

WESTERN = ["Zürich", "é", "µg", "°C", "€", "ß", "“x”", "ÉÈ", "½", "1.5", "x", "\x1b[0m", "\x1a", "coding: cp1252"]
OTHERS = ["東京", "Москва", "😀", "č", "Ã©"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("encodings") / "a.csv"

    def read(content):
        path.write_bytes(content)
        return read_text(path)[0]

    return read


def tables(cells):
    return st.lists(st.lists(st.sampled_from(cells), min_size=1).map(",".join)).map("\n".join)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@given(tables(WESTERN + OTHERS))
def test_a_byte_order_mark_decides(read, encoding, text):
    assert read(f"\ufeff{text}".encode(encoding)) == text


@settings(max_examples=100)
@given(tables(WESTERN + OTHERS))
@example("°C,Ã©")
def test_what_can_be_utf_8_is(read, text):
    assert read(text.encode()) == text


@settings(max_examples=100)
@given(tables(WESTERN))
def test_the_rest_is_windows_1252_however_short(read, text):
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_letter_at_the_end_of_a_long_file_counts(read, encoding):
    text = "1,2.5,abc\n" * 1_100_000 + "é"
    assert read(text.encode(encoding)).endswith("abc\né")


@pytest.mark.parametrize("content", [b"a,b\n\x81,1", "a,b\n1,2".encode("utf-16-le"), bytes(range(256))])
def test_anything_else_is_refused(read, content):
    with pytest.raises(fedkeel.Error, match=r"a\.csv does not look like text"):
        read(content)
