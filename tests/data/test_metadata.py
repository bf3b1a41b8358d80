import io

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.files import labels_by_shade, load, reasons, write, zipped
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("decoding_in_process")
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
        ("file_name,label\nb,cat\n", "no row.*names an image"),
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


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), stream := io.BytesIO())
    return stream.getvalue()


def spreadsheet(*rows):
    """An OpenDocument one, which is the shortest to write."""

    def cell(value):
        kind = "string" if isinstance(value, str) else "float"
        return f'<table:table-cell office:value-type="{kind}" office:{"string-" * (kind == "string")}value="{value}"/>'

    lines = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f'<office:body><table:table table:name="a">{lines}</table:table></office:body>',
        }
    )


@pytest.mark.parametrize(
    "name, content",
    [
        ("labels.csv", "id,kind\n0001,-1\n0002,1\n"),
        ("labels.csv", "kind,image_id\n-1,0001.png\n1,0002.png\n"),
        ("labels.csv", "photo,kind\ntrain/img/0001.png,-1\ntrain/img/0002.png,1\n"),
        ("labels.csv", "id;kind\n1;-1\n2;1\n"),
        ("labels.tsv", "path\tkind\nC:\\me\\0001.jpg\t-1\nC:\\me\\0002.jpg\t1\n"),
        ("list_attr.txt", "2\nround kind\n0001.png  1 -1\n0002.png -1  1\n"),
        ("labels.json", '[{"id": "0001", "kind": -1}, {"id": "0002", "kind": 1}]'),
        ("labels.json", '{"0001.png": {"kind": -1}, "0002.png": {"kind": 1}}'),
        ("labels.parquet", parquet(id=[1, 2], kind=[-1.0, 1.0])),
        ("labels.ods", spreadsheet(["My pets"], ["id", "kind"], [1, -1], [2, 1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_table_can_be_named_and_its_ids_may_lack_folder_and_extension(tmp_path, name, content):
    files = {"train/img/0001.png": 1, "train/img/0002.png": 2, "test/img/0001.png": 3}
    outside = write(tmp_path, {name: content, "set.zip": zipped(files | {f"notes/{name}": content})}) / name
    for source, table in (write(tmp_path / "data", files), str(outside)), (tmp_path / "set.zip", name):
        images = load(source, table=table, label_column="kind")
        assert labels_by_shade(images) == {1: "-1", 2: "1"} and images.classes == ("-1", "1")


def test_a_label_column_finds_its_table_and_an_edit_is_noticed(tmp_path):
    for label in ("cat", "dog"):
        write(tmp_path, {"a.png": 1, "labels.csv": f"id,breed\na,{label}\n", "other.csv": "id,size\na,1\n"})
        assert labels_by_shade(load(tmp_path, label_column="breed")) == {1: label}
    with pytest.raises(UserError, match=r"label\.csv names no file. The data has: labels\.csv, other\.csv"):
        load(tmp_path, table="label.csv")


def test_an_id_that_fits_two_images_is_refused(tmp_path):
    write(tmp_path, {"x/a.png": 1, "y/a.png": 2, "metadata.csv": "id,label\na,cat\n"})
    with pytest.raises(UserError, match=r"fits both x/a\.png and y/a\.png"):
        load(tmp_path)


def test_the_other_columns_and_the_captions_are_kept(tmp_path):
    table = "file_name,label,age\na.png,cat,3\nb.png,dog,\n"
    images = load(write(tmp_path, {"a.png": 1, "b.png": 2, "b.txt": "A dog, é\n", "metadata.csv": table}))
    assert (images.column("age"), images.column("caption")) == (["3", None], [None, "A dog, é"])
    assert load(write(tmp_path, {"b.txt": "edited"}), labels=False).column("caption") == [None, "edited"]


def test_a_table_does_not_label_another_split_that_has_the_same_ids(tmp_path):
    files = {"train/1.png": 1, "train/2.png": 2, "test/1.png": 3, "test/2.png": 4}
    write(tmp_path, files | {"labels.csv": "id,label\n1,cat\n2,dog", "testLabels.csv": "id,label\n1,dog\n2,cat"})
    assert labels_by_shade(load(tmp_path, table="labels.csv")) == {1: "cat", 2: "dog"}
    assert labels_by_shade(load(tmp_path, table="testLabels.csv", split="test")) == {3: "dog", 4: "cat"}
    for table, split in (("labels.csv", "test"), ("testLabels.csv", None)):
        with pytest.raises(UserError, match="only images that are not read"):
            load(tmp_path, table=table, split=split)
