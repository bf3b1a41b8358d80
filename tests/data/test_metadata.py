import pytest

from tests.data.files import labels_by_shade, load, reasons, write
from trainer.errors import UserError

IMAGES = {"a.png": 1, "sub/e\u0301.png": 2}


@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.csv", "sep=;\nMy pets;;\n;file_name;label\n0;a.png;NA\n1;sub/é.png;007\n"),
        ("metadata.csv", "file_name,label\na.png,NA\nsub/é.png,007\n"),
        ("Metadata.CSV", '\ufeff\r\nFile Name; LABEL;\r\n;;\r\n./a.png; "NA";\r\nsub\\é.png;007 ;\r\n\r\n'),
        ("metadata.csv", 'class\ttext\tpath\rNA\t"a,\nb"\ta.png\r007\t\tsub/é.png'),
        ("metadata.jsonl", '\ufeff{"file_name":"a.png","label":"NA"}\r\n\r\n{"label":"007","file_name":"sub/é.png"}'),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    assert labels_by_shade(load(write(tmp_path, IMAGES | {name: text}))) == {1: "NA", 2: "007"}


@pytest.mark.parametrize(
    "text, message",
    [
        ("file_name,label\na.png,é".encode("cp1252"), "not UTF-8"),
        ("file_name,label\na.png,x".encode("utf-16-le"), "NUL bytes"),
        ("a.png,cat\nb.png,dog\n", "needs a header"),
        ("file_name,label\n", "no rows"),
        ("Title\nfile_name,label\na.png,cat, tabby\n", "line 3: 3 cells"),
        ('file_name,label\na.png,"cat\nb.png,dog\n', "check the quotes"),
        ("file_name,label\na.png,cat\na.png,dog\n", "line 3.*both 'cat' and 'dog'"),
        ("file_name,label,class\na.png,1,2\n", "one of: label, class"),
        ("file_name,label\na,cat\n", "no row.*names an image"),
    ],
)
def test_a_faulty_table_names_its_fault(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, IMAGES | {"metadata.csv": text}))


def test_images_and_labels_without_a_partner_are_reported(tmp_path):
    images = load(write(tmp_path, IMAGES | {"metadata.csv": "file_name,label\na.png,cat\ngone.png,dog\n"}))
    assert labels_by_shade(images) == {1: "cat", 2: None}
    assert list(reasons(images, "missing")) == ["gone.png"]
    assert "1 image without a label" in "\n".join(images.summary())


def test_a_column_of_another_name_is_offered(tmp_path):
    write(tmp_path, {"a.png": 1, "b.png": 2, "metadata.csv": "file_name,Breed\na.png,1.0\nb.png,-1\n"})
    assert "can name one of: Breed" in load(tmp_path).summary()[0]
    assert labels_by_shade(load(tmp_path, label_column="breed")) == {1: "1", 2: "-1"}
