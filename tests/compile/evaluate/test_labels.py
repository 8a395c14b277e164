import pytest

from compile.evaluate.labels import read_labels
from runtime.errors import InputError

CLEAN = "file,label\nday/1.jpg,yes\nday/café 2.JPG,no\n"
EXPECTED = [("1.jpg", "yes"), ("café 2.JPG", "no")]


@pytest.fixture
def read(tmp_path):
    def read(content, choices=None, log=pytest.fail):
        (tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        labels = read_labels(tmp_path / "labels.csv", choices, ["Is it open?"], log)
        return labels.choices, [(frame.path.name, frame.label) for frame in labels.frames]

    touch(tmp_path, "day/1.jpg", "day/café 2.JPG")
    return read


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("/", "\\"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "sep=|\r\n" + CLEAN.replace(",", "|"),
        CLEAN.partition("\n")[2].encode("utf-8-sig"),
        "day/1.jpg, Yes ,,\n,,,\n\nday/café 2.JPG,NO",
        "Datei;Offen\nday/1.jpg;TRUE\nday/café 2.JPG;FALSE\n;\n",
        "file,Is it\xa0open?,taken\n(path),(yes or no),(day)\nday/1.jpg,yes,5\nday/café 2.JPG,no,6\n",
        "1,day/1.jpg\n0,day/café 2.JPG\n",
        'Table 1\n,Note,Label,File\n0,"dark; wet,\nwindy",yes,day/1.jpg\n1,see 1.jpg,no,"day/café 2.JPG"\n',
        "file;score;Is it dark?;Is it open?\nday/1.jpg;0,5;no;yes\nday/café 2.JPG;0,25;yes;no\n",
    ],
)
def test_a_csv_as_spreadsheets_save_it_gives_the_clean_ones_labels(read, content):
    assert read(content) == (["yes", "no"], EXPECTED)


def test_a_path_may_be_absolute(read, tmp_path):
    assert read(CLEAN.replace("day", str(tmp_path / "day")))[1] == EXPECTED


def test_given_choices_keep_their_order_and_spelling(read):
    assert read("day/1.jpg,1\nday/café 2.JPG,0", ["0", "1", "2"]) == (
        ["0", "1", "2"],
        [("1.jpg", "1"), ("café 2.JPG", "0")],
    )
    assert read("day/1.jpg,true", ["No", "Yes"]) == (["No", "Yes"], [("1.jpg", "Yes")])


def test_labels_that_look_alike_are_one_choice(read, tmp_path):
    touch(tmp_path, "3.jpg")
    choices, frames = read("day/1.jpg,cafe\u0301\xa0open\nday/café 2.JPG,Café  open\n3.jpg,shut\n")
    assert choices == ["café open", "shut"] and [label for _, label in frames] == ["café open", "café open", "shut"]


def test_blank_and_repeated_labels_are_reported(read):
    notes = []
    assert read(CLEAN + "day/3.jpg,\n./day/1.jpg,Yes\n", log=notes.append)[1] == EXPECTED
    assert "such as row 4" in notes[0] and "Counting each file once" in notes[1]


@pytest.mark.parametrize(
    ("content", "choices", "cause"),
    [
        ("", None, "No column of .* names pictures"),
        ("file,label\n", None, "No column"),
        ("file,label\nday/1.jpg,\n", None, "no labelled pictures"),
        ("day/1.jpg\n", None, "0 columns beside"),
        ("day/1.jpg,yes,dark\n", None, "2 columns beside its files.*headed 'label'"),
        (CLEAN + "\nday/3.jpg,no\n", None, "row 5: there is no file 'day/3.jpg'"),
        (CLEAN + "day/1.jpg,no\n", None, "day/1.jpg is labelled both 'yes' and 'no'"),
        (CLEAN, ["open", "shut"], "labelled 'yes', and the choices are open, shut"),
        ("day/1.jpg,cat\n", None, "Every frame is labelled 'cat'"),
        (CLEAN.encode("cp1252"), None, 'not UTF-8 text.* save it as "CSV UTF-8"'),
        (CLEAN.encode("utf-16"), None, "not UTF-8 text"),
        pytest.param('"' + "x" * 200_000, None, "is not a CSV", id="an open quote"),
    ],
)
def test_a_mistake_in_a_csv_is_named(read, content, choices, cause):
    with pytest.raises(InputError, match=cause):
        read(content, choices)


def test_each_subfolder_is_a_choice(tmp_path):
    touch(tmp_path, "cat/10.jpg", "cat/2.jpg", "cat/._2.jpg", "Dog/night/1.png", "__MACOSX/cat/._2.jpg", "unsorted.jpg")
    (tmp_path / "nobody").mkdir()
    notes = []
    labels = read_labels(tmp_path, None, [], notes.append)
    assert labels.choices == ["cat", "Dog", "nobody"]
    assert [(frame.name, frame.label) for frame in labels.frames] == [
        ("Dog/night/1.png", "Dog"),
        ("cat/2.jpg", "cat"),
        ("cat/10.jpg", "cat"),
    ]
    assert "1 of the files, such as unsorted.jpg" in notes[0]


def test_a_folder_with_no_labels_is_refused(tmp_path):
    touch(tmp_path, "1.jpg")
    with pytest.raises(InputError, match=r"no labelled pictures.*subfolder"):
        read_labels(tmp_path, None, [], pytest.fail)
    with pytest.raises(InputError, match="There is no"):
        read_labels(tmp_path / "absent", None, [], pytest.fail)
