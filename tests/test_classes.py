import pytest

from saliency_cli.errors import UsageError
from saliency_cli.inputs.classes import ClassIndex, read_classes
from saliency_cli.settings import Settings

NAMES = ["ants", "honey bee", "café"]


@pytest.fixture
def read(tmp_path):
    def run(suffix, text, encoding="utf-8"):
        path = tmp_path / f"classes.{suffix}"
        path.write_bytes(text.encode(encoding))
        return read_classes(Settings(classes=path).classes)

    return run


def test_a_comma_list_and_a_python_list():
    assert read_classes(Settings(classes="ants, honey bee,café").classes) == NAMES
    assert read_classes(Settings(classes=["wasp, hornet", "a/b"]).classes) == ["wasp, hornet", "a/b"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "# my classes\nants \n\nhoney bee\ncafé\n\n"),
        ("txt", "ants, honey bee, café"),
        ("txt", "0 ants\n2 café\n1 honey bee"),
        ("txt", "ants: 0\nhoney bee: 1\ncafé: 2"),
        ("txt", "n00000001 ants\nn00000002 honey bee\nn00000003 café"),
        ("txt", "{0: 'ants',\n 1: 'honey bee',\n 2: 'café'}"),
        ("txt", "['ants', 'honey bee', 'café']"),
        ("txt", "{'café': 2, 'ants': 0, 'honey bee': 1}"),
        ("json", '["ants", "honey bee", "café",]'),
        ("json", '{"2": "café", "0": "ants", "1": "honey bee"}'),
        ("json", '{"café": "2", "ants": "0", "honey bee": "1"}'),
        ("json", '{"0": ["n1", "ants"], "1": ["n2", "honey bee"], "2": ["n3", "café"]}'),
        ("json", '{"model_type": "vit", "id2label": {"0": "ants", "1": "honey bee", "2": "café"}}'),
        ("csv", "Class Name;ID\ncafé;2\nants;0\nhoney bee;1\n"),
        ("csv", ",label\n0,ants\n1,honey bee\n2,café\n"),
        ("csv", "name,\nants,\nhoney bee,\ncafé,\n"),
        ("csv", '0,ants\n1,"honey bee"\n2,café\n'),
    ],
)
def test_files_as_people_save_them(read, suffix, text):
    assert read(suffix, text) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(read, encoding):
    assert read("txt", "\r\n".join(NAMES), encoding) == NAMES


def test_numbers_and_commas_can_be_part_of_a_name(read):
    assert read("txt", "10 cents\n20 cents") == ["10 cents", "20 cents"]
    assert (
        read("txt", "wasp, hornet\nants")
        == read("csv", "name\nwasp, hornet\nants")
        == ["wasp, hornet", "ants"]
    )
    assert read("json", '{"10": 1, "1": 0, "2": 2}') == ["1", "10", "2"]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("json", "", "no class names"),
        ("json", '["a",\n// b\n]', "line 2 is not valid JSON"),
        ("json", '["a", null]', "not a class name"),
        ("json", '{"a": "b"}', "expected a list"),
        ("txt", "1 ants\n2 bees", "from 0 to 1.*missing: 0"),
        ("csv", "index\n0\n1", "no column of names"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(read, suffix, text, message):
    with pytest.raises(UsageError, match=f"classes.{suffix}.*{message}"):
        read(suffix, text)


def test_a_missing_file_is_not_a_class_name():
    with pytest.raises(UsageError, match="Cannot read"):
        read_classes(["absent.txt"])


def test_lookup():
    index = ClassIndex(["10", "2", "Honey bee, Apis", "A", "a"])
    expected = {
        "2": 1,
        "02": 1,
        "10": 0,
        "3": 3,
        "honey_bee": 2,
        "APIS": 2,
        "A": 3,
        "a": 4,
        "5": None,
        "-1": None,
    }
    assert {text: index.lookup(text) for text in expected} == expected
    with pytest.raises(UsageError, match="Did you mean 'honey bee'"):
        index.find("hony bee")


def test_imagenet_synsets_and_namesakes():
    from torchvision.models import ResNet18_Weights

    index = ClassIndex(ResNet18_Weights.DEFAULT.meta["categories"])
    assert [index.find(name) for name in ("n01440764", "n02123045_tabby", "n15075141")] == [0, 281, 999]
    with pytest.raises(UsageError, match=r"ambiguous: 134 .* 517"):
        index.find("crane")
