import pytest

from torchtwin.errors import TorchtwinError
from torchtwin.files import toml as tables
from torchtwin.files import units

TEXT = 'count = 8\n\n[link]  # a comment\nlatency = "5 µs"\n'


def read(path):
    top = tables.read_toml(path, "a test file")
    top.allow(["count", "link"])
    link = top.table("link")
    link.allow(["latency"])
    return top.get("count", units.parse_count), link.require("latency", units.parse_seconds, '"5 us"')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        f"```toml\nversion = 1\n{TEXT}```",
        TEXT.replace("link", "LINK").replace("count", "Count"),
        TEXT.replace('"5 µs"', "\u201c5 µs\u201d"),
    ],
)
def test_files_as_people_save_them(tmp_path, encoding, text):
    (tmp_path / "a.toml").write_bytes(text.encode(encoding))
    assert read(tmp_path / "a.toml") == (8, pytest.approx(5e-6))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("latency", "latancy", r"line 4: unknown key latancy in \[link\]. Did you mean latency\?"),
        ("[link]", "[lnk]", r"line 3: unknown key lnk. Did you mean link\?"),
        ('"5 µs"', "5", "line 4: latency = 5 has no unit"),
        ('"5 µs"', "5 us", 'line 4: .* in quotes: latency = "5 us"'),
        ('latency = "5 µs"', "", r"line 3: latency is missing in \[link\]"),
        ("8", "0", "line 1: count = 0 is not a whole number"),
        ("8\n", "8\ncount = 9", "line 2: .* twice"),
        ("8\n", "8\nCount = 9", "line 1: Count is given twice"),
        ("8", "nan", "line 1: count = nan is not a whole number"),
        ("8", "1,024", "line 1: .* nothing for thousands"),
        ("count = 8", "version = 2\nshape = 1", "line 1: it is of version 2, .* Upgrade torchtwin"),
        ("count = 8", "a" + ".a" * 200 + " = 1", "line 1: it has over 128 dots"),
    ],
)
def test_errors_name_the_line(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(TorchtwinError, match=f"a.toml, {message}"):
        read(tmp_path / "a.toml")


def test_a_legacy_encoding_is_named_where_it_matters(tmp_path):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("µs", "us").replace("a comment", "für").encode("cp1252"))
    assert read(tmp_path / "a.toml")[0] == 8
    (tmp_path / "a.toml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(TorchtwinError, match=r"line 4: .* Save the file as UTF-8"):
        read(tmp_path / "a.toml")
