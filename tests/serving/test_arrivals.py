import pytest

from torchtwin import TorchtwinError
from torchtwin.planning.serving.arrivals import read_arrivals

TITLES = "arrival_s,input_len,output_len\n"


def read(folder, text, encoding="utf-8"):
    (path := folder / "load.csv").write_bytes(text.encode(encoding))
    found = read_arrivals(path)
    return found.arrivals_s.round(3).tolist(), found.prompts.tolist(), found.outputs.tolist()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{TITLES}0,1200,30\n1.25,512,64\n", "utf-8"),
        (f'{TITLES}11.25,512,64.00\n,,\n10,"1,200",30,\n'.replace("\n", "\r\n"), "utf-8-sig"),
        ("sep=;\nLoad test;;\n\nArrival (s);Prompt tokens;Output tokens\n0;1 200;30\n1,250;512;64", "cp1252"),
        ("id\tOSL\tISL\ttime [ms]\n7\t30\t1200\t0\n8\t64\t512\t1.25 s\n", "utf-16"),
        (f'{TITLES}"0,5",1200,30\n"1,750",512,64', "utf-8"),
        ("timestamp,input_length,output_length\n1700000000000,1200,30\n1700000001250,512,64", "utf-8"),
        ('time,prompt,prompt_tokens,output\n0,"a,\nb",1200,30\n1.25,#c,512,64', "utf-8"),
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59,1200,30\n2023-11-17T01:00:00.25+01:00,512,64",
            "utf-8",
        ),
        (f"{TITLES}11/16/2023 11:59:59 PM,1200,30\n11/17/2023 12:00:00.25 AM,512,64", "utf-8"),
        (f"{TITLES}01.02.2023 9:00:00,1200,30\n01.02.2023 9:00:01.25,512,64", "utf-8"),
    ],
)
def test_it_is_read_as_spreadsheets_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == ([0, 1.25], [1200, 512], [30, 64])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TITLES}0,5,5\n\n#DIV/0!,5,5", 'row 4, column "arrival_s": "#DIV/0!" is not'),
        (f"{TITLES}0,5,0", 'row 2, column "output_len": "0" is not a whole number of 1'),
        (f"{TITLES}0,1.200,5", 'row 2, column "input_len": "1.200" has a point'),
        (f"{TITLES}-1,5,5", "row 2.* is negative"),
        (f"A title\n{TITLES}0,5,5\n0,5", "row 4: it has 2 cells"),
        (f"{TITLES}0,5,1,200", "row 2: it has 4 cells"),
        (f'{TITLES}0,5,5\n0,"5,5\n1,5,5', "row 3: it cannot be read"),
        (f"{TITLES}01/02/2023 9:00,5,5\n02/02/2023 9:00,5,5", "row 3.* its day or its month first"),
        (f"{TITLES}2023-02-28 9:00,5,5\n2023-02-30 9:00,5,5", "row 3.* has no date like"),
        (f"{TITLES}15:46,5,5", "row 2.* is not a time"),
        (f"{TITLES}0,5,5\n1700000000,5,5", "row 3.* 19,676 days after row 2"),
        ("0,5,5\n", "no column for arrival_s"),
        ("", "no column for arrival_s"),
        ("time,isl,input_len,osl\n0,5,5,5", 'both "isl" and "input_len"'),
        (TITLES, "no rows"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, message):
    with pytest.raises(TorchtwinError, match=f"load.csv.*{message}"):
        read(tmp_path, text)
