import io
import random
import shutil
import subprocess
import sys
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from tests.data.files import encoded, write
from tests.support.runs import assert_same_end, imago, refusal, rewind, train
from trainer.config.dataset import DatasetConfig
from trainer.data.pictures import to_pil
from trainer.data.prepare import prepare
from trainer.data.sources.memory import offered
from trainer.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
PICTURES = [to_pil(image) for image in PIXELS]
LABELS = [0, 1, 1, 0, 1, -1]
NAMED = ["dog", "cat", "cat", "dog", "cat", None]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))


def load(data, size=(8, 8), **options):
    with offered(data) as name:
        return prepare(name, size, DatasetConfig(**options))


def name_of(data):
    with offered(data) as name:
        return name


def labels(images):
    return [images.classes[label] if label >= 0 else None for label in images.labels]


class Made(Dataset):
    def __init__(self, item, classes=None):
        self.item, self.classes = item, classes

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return self.item(index)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PIXELS)

    def __len__(self):
        return 6


def table(**columns):
    dataset = datasets.Dataset.from_dict({"photo": PICTURES, "kind": LABELS} | columns)
    return dataset.cast_column("kind", datasets.ClassLabel(names=["dog", "cat"]))


FORMS = {
    "uint8": lambda: PIXELS,
    "int64": lambda: PIXELS.astype(np.int64),
    "unit floats": lambda: PIXELS / 255,
    "signed half floats": lambda: (PIXELS / 127.5 - 1).astype(np.float16),
    "fortran order": lambda: np.asfortranarray(PIXELS),
    "tensor": lambda: TENSOR,
    "tensor with gradient": lambda: (TENSOR / 127.5 - 1).requires_grad_(),
    "mixed list": lambda: [*PICTURES[:2], *PIXELS[2:4], TENSOR[4], TENSOR[5] / 255],
    "TensorDataset": lambda: TensorDataset(TENSOR),
    "dicts": lambda: Made(lambda index: {"x": TENSOR[index], "other": object()}),
    "table": table,
    "table with boxes": lambda: table(boxes=np.ones((6, 2, 4))),
    "table in torch format": lambda: table().with_format("torch"),
    "table of arrays": lambda: datasets.Dataset.from_dict({"x": PIXELS / 255}),
    "table of tensors": lambda: datasets.Dataset.from_dict({"x": TENSOR.numpy()}).with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels_and_keeps_its_name(form):
    images = load(FORMS[form]())
    assert np.array_equal(images.pixels, PIXELS)
    assert images.source == name_of(FORMS[form]())
    if not form.startswith("table"):
        assert np.array_equal(images.ids, load(PIXELS).ids)  # and so the same images are held out


@pytest.mark.parametrize("options", [{}, {"fit": "pad", "channels": 4}, {"fit": "squash", "channels": 1}])
def test_framing_is_that_of_png_files(tmp_path, options):
    noise = np.random.default_rng(1).integers(0, 256, (21, 34, 4), np.uint8)
    arrays = [noise, noise[..., :3], noise[..., :1], noise[:5, :6, :3]]
    palette, profiled = to_pil(noise[..., :3]).quantize(8), to_pil(noise[..., :3])
    palette.info["transparency"] = 2
    profiled.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    opened = Image.open(io.BytesIO(encoded(profiled.resize((200, 150)), "JPEG")))
    others = [palette, profiled, opened, to_pil(noise).convert("LA"), profiled.convert("1")]
    ours = load(arrays + others, (8, 12), **options)
    files = {f"{index}.png": encoded(image) for index, image in enumerate([*map(to_pil, arrays), *others])}
    theirs = prepare(str(write(tmp_path / "data", files)), (8, 12), DatasetConfig(**options))
    assert np.array_equal(ours.pixels, theirs.pixels) and opened.size == (200, 150)
    assert np.array_equal(ours.records["remarks"], theirs.records["remarks"])


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[274] = 6
    images = load([Image.open(io.BytesIO(encoded(PICTURES[0], exif=exif)))])
    assert np.array_equal(images.pixels[0], np.rot90(PIXELS[0], -1))


def test_the_range_is_decided_for_the_whole_set_and_reported():
    bright, dark = np.full((8, 8), 0.5), np.full((8, 8), -1.0)
    signed, unit = load([bright, dark]), load([bright, bright * 2.001])
    assert signed.pixels[:, 0, 0, 0].tolist() == [191, 0] and "-1 is read as black" in signed.summary()[0]
    assert unit.pixels[:, 0, 0, 0].tolist() == [128, 255] and "so 0 is read as black" in unit.summary()[0]
    assert signed.ids[0] != unit.ids[0]
    mask = PIXELS[..., 0] > 127
    for data in (mask, torch.from_numpy(mask).bfloat16(), [Image.fromarray(each.astype("f")) for each in mask]):
        assert np.array_equal(load(data, channels=1).pixels[..., 0], mask * 255)
    assert "nearly black" in load(mask.astype(np.uint8)).summary()[0]


BANDS = np.random.default_rng(0).random((6, 8, 8, 5), np.float32)


@pytest.mark.parametrize(
    "data, values",
    [
        (BANDS, BANDS),
        (torch.from_numpy(BANDS).permute(0, 3, 1, 2), BANDS),
        (BANDS[..., :4], BANDS[..., :4]),
        (BANDS[..., 0] / 100, BANDS[..., :1] / 100),
        (PIXELS[..., :2], PIXELS[..., :2]),
        (PIXELS.astype(float), PIXELS),
        (TENSOR / 64 - 2, PIXELS / 64 - 2),
        ([Image.fromarray(image[..., 0].astype(np.uint16) * 16) for image in PIXELS], PIXELS[..., :1] * 16.0),
    ],
    ids=["bands", "tensor", "four", "faint", "two", "to 255", "normalised", "12-bit"],
)
def test_what_is_no_picture_keeps_its_values_and_channels(data, values, decoding_in_process):
    images = load(data)
    assert np.array_equal(images.values, values) and images.pixels[:].max() > 254


def test_pictures_keep_their_depth_if_asked_and_can_be_cut():
    assert np.array_equal(load(BANDS[..., 0], dtype="float32").values, BANDS[..., :1])
    assert np.array_equal(load(PICTURES[:1], (4, 8), fit="patches").values.reshape(8, 8, 3), PIXELS[0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([PIXELS[0] / 255, np.full((8, 8), np.nan), PIXELS[1] / 255], "NaN"),
        (np.full((2, 8, 8), np.inf), "infinite"),
        ([PICTURES[0], PIXELS[1].astype(float)], r"255, but floats.*divide"),
        ([PICTURES[0], PIXELS[1].astype(np.uint16) * 257], "integers must"),
        ([PICTURES[0], PIXELS[1, ..., :2]], "has 2 channels"),
        (PIXELS.astype(complex), "complex128"),
        (PIXELS[None], r"the shape \(H, W"),
        (np.zeros((8, 8, 5)), "single image"),
        (PIXELS[:, :0], "shape"),
        (PIXELS.reshape(6, -1), r"image 0 has the shape \(192,\)"),
        (TENSOR.numpy(), "moveaxis"),
        (torch.from_numpy(PIXELS), "movedim"),
        (PIXELS[0], "single image"),
        (TENSOR[0], "single image"),
        (PIXELS[:0], "empty"),
        ([], "empty"),
        (table().select([]), "empty"),
        (["a.png"], "of type str"),
        ([(PIXELS[0], 1, 2)], "3 parts"),
        ([(PIXELS[0], np.eye(3)[0])], "one name or number"),
        ([(PICTURES[0], PICTURES[1])], "one name or number"),
        ([Image.open(io.BytesIO(encoded(PICTURES[0])[:100]))], "image 0 cannot be read"),
        ((PIXELS, LABELS), "zip"),
        (iter(PIXELS), "stream"),
        (Stream(), "stream"),
        (table().to_iterable_dataset(), "stream"),
        (DataLoader(TensorDataset(TENSOR)), r"\.dataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_data_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        load(data)


def test_labels():
    pets = Made(lambda index: (PICTURES[index], torch.tensor(LABELS[index])), ["dog", "cat"])
    assert labels(load(pets)) == labels(load(list(zip(PIXELS, NAMED, strict=True)))) == NAMED
    assert labels(load(Subset(pets, [1, 0]))) == labels(load(Subset(table(), [1, 0]))) == ["cat", "dog"]
    assert load(pets, labels=False).classes == ()
    assert load(TensorDataset(TENSOR, torch.tensor([10, 2, 2, 1, 1, 1]))).classes == ("1", "2", "10")
    pets.classes = [("crane", "bird"), ("crane",)]
    assert load(pets).classes == ("crane 0", "crane 1")
    with pytest.raises(UserError, match="no columns"):
        load(pets, label_column="kind")


def test_columns_and_splits_of_hugging_face_sets():
    assert labels(load(table())) == NAMED
    wide = table(mask=PICTURES[::-1], owner=list("aabbcc"))
    with pytest.raises(UserError, match="image-column one of: photo, mask"):
        load(wide)
    images = load(wide, image_column="mask", label_column="owner")
    assert np.array_equal(images.pixels, PIXELS[::-1]) and labels(images) == list("aabbcc")
    splits = datasets.DatasetDict(train=table().select([3, 1]), test=table().select([2]))
    assert np.array_equal(load(splits).pixels, PIXELS[[3, 1]]) and len(load(splits, split="test")) == 1

    def inverted(batch):
        return {"images": [1 - np.asarray(image) / 127.5 for image in batch["photo"]], "kind": batch["kind"]}

    images = load(splits.with_transform(inverted), split="test")
    assert np.array_equal(images.pixels, 255 - PIXELS[[2]]) and labels(images) == ["cat"]
    assert "using test" in images.notes[0]


def test_a_column_called_bytes_does_not_hide_the_labels():
    for label in ("cat", "dog"):
        rows = {"bytes": [encoded(picture) for picture in PICTURES], "label": [label, "bird"] * 3}
        assert load(datasets.Dataset.from_dict(rows)).classes == ("bird", label)


def test_a_table_of_paths_follows_its_files(tmp_path):
    paths = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.png")]}).cast_column("image", datasets.Image())
    for level in (1, 2):
        write(tmp_path, {"a.png": level})
        assert load(paths).pixels[0, 0, 0, 0] == level


def test_the_name_follows_the_content_and_lasts_for_the_block():
    edited = PIXELS.copy()
    edited[-1, -1, -1, -1] ^= 1
    pairs = [Made(lambda index: (PIXELS[index], 0), classes) for classes in (["a"], ["b"])]
    variants = [PIXELS, edited, PIXELS[::-1], PIXELS.reshape(6, 4, 16, 3), *pairs, table(), table(kind=[0] * 6)]
    assert len(set(map(name_of, variants))) == len(variants)
    with offered(PIXELS) as name:
        assert name_of(PIXELS.copy()) == name and name.startswith("array-") and name.endswith("@python")
        assert len(prepare(name, (8, 8), DatasetConfig())) == 6
    with pytest.raises(UserError, match=f"{name}: these images came from Python"):
        prepare(name, (8, 8), DatasetConfig())


def noisy(index):
    return (PIXELS[index] / 255 + random.random() + np.random.rand() + torch.rand(()).item()) / 4


def test_random_transforms_are_drawn_alike_and_leave_the_callers_state():
    def draws(seed, work):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        work()
        return random.random(), np.random.rand(), torch.rand(()).item()

    def failing():
        with pytest.raises(ZeroDivisionError):
            load(Made(lambda index: noisy(index).size / 0))

    sets = []
    for seed in (1, 2):
        assert draws(seed, lambda: sets.append(load(Made(noisy)))) == draws(seed, failing) == draws(seed, list)
    assert sets[0].folder == sets[1].folder and "random transforms" in sets[0].notes[-1]
    assert not load(Made(PIXELS.__getitem__)).notes
    own = np.random.default_rng()
    with pytest.raises(UserError, match="generator of their own"):
        load(Made(lambda index: own.random((8, 8))))


def test_another_process_finds_the_same_names():
    script = "from tests.data.test_memory import *; print(name_of(Made(noisy)), name_of(table()))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [name_of(Made(noisy)), name_of(table())]


def test_a_memory_map_is_not_copied(tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.float32, (400, 128, 128, 3))
    tracemalloc.start()
    try:
        assert len(load(array)) == 400
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 20
    finally:
        tracemalloc.stop()


def test_the_command_takes_a_runs_images_from_the_cache(tmp_path, capsys):
    with offered(np.random.default_rng(2).random((48, 8, 8, 3))) as name:
        whole = train(name, tmp_path / "whole")
    assert "0 is read as black" in capsys.readouterr().err
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 8)
    imago("train", "--out", resumed)
    assert_same_end(resumed, whole)
    imago("evaluate", whole, "--count", 4, "--copies-only")
    log = capsys.readouterr().err
    assert log.count("supply them. The run takes its images from the cache") == 2
    imago("cache", "--clear")
    assert "came from Python" in refusal("evaluate", whole, "--copies-only")
    assert "came from Python" in refusal("train", "--out", rewind(resumed, 8))
