import pytest

from torchtwin.errors import TorchtwinError
from torchtwin.hardware import typed_files, units

TEXT = 'count = 8\n\n[link]  # a comment\nlatency = "5 µs"\n'


def read(path):
    top = typed_files.read_toml(path)
    top.allow(["count", "link"])
    link = top.table("link")
    link.allow(["latency"])
    return top.get("count", typed_files.count), link.require("latency", units.parse_seconds, '"5 us"')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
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
    ],
)
def test_errors_name_the_line(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(TorchtwinError, match=f"a.toml, {message}"):
        read(tmp_path / "a.toml")
