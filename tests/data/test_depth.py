"""Images that keep their depth and their channels: arrays, and 16-bit, signed, float and multi-band files."""

import io
import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from tests.data.files import encoded, labels_by_shade, load, names, npz, reasons, tarred, tiff, write, zipped
from tests.support.runs import imago, refusal
from trainer.data import ranges
from trainer.data.headers import as_npy
from trainer.data.image_set import MANIFEST, RECORDS
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("decoding_in_process")
GREY = {"photometric": "minisblack"}


def noise(*shape, dtype="uint16", low=0, high=4096, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def first(values):
    return np.moveaxis(values, -1, -3)


def said(images):
    return "\n".join(images.summary())


FILES = {
    "12-bit grey": (noise(8, 8, 1), "a.tif", lambda values: tiff(values[..., 0])),
    "big-endian LZW": (noise(8, 8, 1), "a.tif", lambda values: tiff(values[..., 0], byteorder=">", compression="lzw")),
    "packed 12-bit": (noise(8, 8, 1), "a.tif", lambda values: tiff(values[..., 0], bitspersample=12)),
    "signed": (noise(8, 8, 1, dtype="int16", low=-1024), "a.tif", lambda values: tiff(values[..., 0])),
    "float RGB": (noise(8, 8, 3, dtype="f4", high=1), "a.tif", lambda values: tiff(values, photometric="rgb")),
    "8 bands": (noise(8, 8, 8), "a.tif", lambda values: tiff(values, planarconfig="contig", **GREY)),
    "5 planes": (noise(8, 8, 5), "a.tif", lambda values: tiff(first(values), planarconfig="separate", **GREY)),
    "bare array": (noise(8, 8, 5, dtype="f4"), "a.tif", tiff),
    "bare array, channels first": (noise(8, 8, 5), "a.tif", lambda values: tiff(first(values))),
    "ImageJ": (noise(8, 8, 2), "a.tif", lambda values: tiff(first(values), imagej=True)),
    "OME": (noise(8, 8, 5), "a.ome.tif", lambda values: tiff(first(values), ome=True, metadata={"axes": "CYX"})),
    "infrared bytes": (
        noise(8, 8, 4, dtype="u1", high=256),
        "a.tif",
        lambda values: tiff(values, photometric="rgb", extrasamples=[0]),
    ),
    "grey PNG": (noise(8, 8, 1), "a.png", lambda values: encoded(Image.fromarray(values[..., 0]))),
    "colour PNG": (noise(8, 8, 3), "a.png", imagecodecs.png_encode),
    "npy": (noise(8, 8, 5, dtype="f4", high=1e-9), "a.npy", as_npy),
    "npy of four bytes": (noise(8, 8, 4, dtype="u1", high=256), "a.npy", as_npy),
    "npz": (noise(8, 8, 2, dtype="int16", low=-9), "a.npz", npz),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_value_and_channel_is_kept(tmp_path, kind):
    values, name, save = FILES[kind]
    images = load(write(tmp_path, {name: bytes(save(values))}))
    assert np.array_equal(images.values, [values]) and images.number_type == values.dtype.name
    assert images.pixels[0].min(axis=(0, 1)).max() < 1 and images.pixels[0].max(axis=(0, 1)).min() > 254
    back = ranges.in_own_units(images.pixels[0], images.range, images.number_type)
    assert back.dtype == values.dtype and np.allclose(back, values, rtol=0, atol=1e-6 * values.max())


@pytest.mark.parametrize(
    "stack, stored",
    [
        (noise(20, 8, 8, 5), np.asarray),
        (noise(20, 8, 8, 5), first),
        (noise(20, 8, 8, 5), np.asfortranarray),
        (noise(2, 8, 8, 40), np.asarray),
        (noise(2, 8, 8, 8), np.asarray),
        (noise(20, 8, 8, 1), np.squeeze),
        (noise(5, 8, 8, 1, dtype="u1", high=256), np.squeeze),
        (noise(5, 8, 8, 3, dtype="u1", high=256), first),
    ],
)
def test_a_stack_brings_its_own_channels_wherever_it_lies(tmp_path, stack, stored):
    files = {"a.npy": as_npy(stored(stack))}
    write(
        tmp_path,
        {"in/a.npy": files["a.npy"], "a.zip": zipped(files), "a.tar": tarred(files), "a.npz": npz(stored(stack))},
    )
    for source in ("in", "in/a.npy", "a.zip", "a.tar", "a.npz"):
        images = load(tmp_path / source)
        assert np.array_equal(images.values, stack) and (images.range is None) == (stack.dtype == np.uint8)


STACK = np.arange(1, 4, dtype=np.uint8).reshape(3, 1, 1, 1).repeat(8, 1).repeat(8, 2)
LABELS = np.array([7, 7, 2])


@pytest.mark.parametrize(
    "files, options",
    [
        ({"a.npz": npz(STACK, LABELS)}, {}),
        ({"a.npz": npz(x_test=STACK + 9, y_test=LABELS, x_train=STACK, y_train=LABELS)}, {}),
        ({"a.npz": npz(val_images=STACK, val_labels=LABELS[:, None], train_images=STACK + 9)}, {"split": "val"}),
        (
            {"a.npz": npz(dapi=STACK, mask=STACK + 9, kind=LABELS.astype("S"))},
            {"image_column": "dapi", "label_column": "kind"},
        ),
        ({"X_train.npy": as_npy(STACK), "y_train.npy": as_npy(LABELS), "X_test.npy": as_npy(STACK + 9)}, {}),
        ({"images.npy": as_npy(STACK), "masks.npy": as_npy(STACK + 9), "labels.npy": as_npy(LABELS), "a.png": 9}, {}),
        ({"7/a.npy": as_npy(STACK[:2]), "2/a.npy": as_npy(STACK[2])}, {}),
        ({f"{at}.npy": as_npy(STACK[at]) for at in range(3)} | {"metadata.csv": "id,label\n0,7\n1,7\n2,2"}, {}),
    ],
    ids=lambda value: " ".join(value),
)
def test_labels_of_arrays(tmp_path, files, options):
    assert labels_by_shade(load(write(tmp_path, files), **options)) == {1: "7", 2: "7", 3: "2"}


def pickled():
    np.save(stream := io.BytesIO(), np.array([{}, {}]))
    return stream.getvalue()


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.npz": npz(left=STACK, right=STACK)}, "image-column one of: left, right"),
        ({"a.npy": as_npy(noise(8, 8, 40))}, "channels 1 if these are 8 grey images, or --dataset.channels 40"),
        ({"a.npy": as_npy(noise(1, 2, 3, 4, 5))}, r"shape \(1, 2, 3, 4, 5\)"),
        ({"a.npy": as_npy(noise(20, 8, 8))[:-9]}, r"a\.npy: it is cut short"),
        ({"a.npy": as_npy(LABELS)}, "no array of real numbers in two dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubtful_array_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, files))


def test_the_bands_of_one_scene_are_not_taken_for_grey_images(tmp_path):
    write(tmp_path, {"a.npy": as_npy(noise(5, 8, 24))})
    with pytest.raises(UserError, match="channels 5 if it is one image"):
        load(tmp_path, fit="patches")
    assert load(tmp_path, fit="patches", channels=5).values.shape == (3, 8, 8, 5)


def test_a_pickle_in_an_array_is_never_loaded(tmp_path):
    assert "a pickle" in load(write(tmp_path, {"a.npy": pickled()})).objection()


def test_arrays_beside_pictures_are_not_the_data(tmp_path):
    images = load(write(tmp_path, {"a.png": 1, "b.png": 2, "embeddings.npy": as_npy(noise(2, 16))}))
    assert names(images) == ["a.png", "b.png"] and list(reasons(images, "ignored")) == ["embeddings.npy"]


def test_an_undeclared_fill_value_is_named_until_the_range_leaves_it_out(tmp_path):
    values = noise(30, 8, 8, 2, dtype="f4", low=0, high=300)
    values[:, :2] = -9999, 0
    summary = said(load(write(tmp_path, {"a.npy": as_npy(values)})))
    assert "channel 1 is often -9999" in summary and "channel 2 is often" not in summary
    assert "is often" not in said(load(tmp_path, range="0,300"))


def test_a_range_that_is_given_needs_no_second_preparation_and_says_what_it_clips(tmp_path):
    values = noise(30, 8, 8, 2, dtype="int16", low=-1000, high=1000)
    own, given = load(write(tmp_path, {"a.npy": as_npy(values)})), load(tmp_path, range="0,1000")
    assert given.folder == own.folder and "clipped" not in said(own)
    assert np.allclose(given.pixels[:], values.clip(0) * 0.255, atol=1e-3)
    assert "clipped: about 4" in said(given) or "clipped: about 5" in said(given)
    assert "Nearly black or flat" in said(load(tmp_path, range="-1000,1000,-1000,65535"))
    assert "3 pairs, but the images have 2 channels" in refusal("inspect", tmp_path, "--dataset.range", "-1,1,0,1,0,1")
    assert "LOW under HIGH" in refusal("inspect", tmp_path, "--dataset.range", "-1,-2")


def test_a_number_type_must_hold_the_range(tmp_path):
    write(tmp_path, {"a.npy": as_npy(noise(4, 8, 8, 1, dtype="f4", low=-1000))})
    for options in ({"range": "0,4095", "dtype": "uint8"}, {"dtype": "uint16"}):
        with pytest.raises(UserError, match="cannot hold"):
            load(tmp_path, **options)
    assert load(tmp_path, range="0,65540", dtype="uint16").range == (0, 65540)


def test_a_hot_pixel_does_not_darken_the_set(tmp_path):
    values = noise(400, 8, 8)
    values[3, 3, 3] = 65535
    images = load(write(tmp_path, {"a.npy": as_npy(values)}))
    assert images.range[1] < 8200 and "clipped: a few of channel 1, which runs from 0 to 65535" in said(images)


def test_quantiles_come_from_all_of_a_set_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(ranges, "SAMPLED_VALUES", 2000)
    quantiles = ranges.Quantiles(1)
    for start in range(0, 100_000, 100):
        quantiles.add(np.arange(start, start + 100, dtype=np.float32))
    assert quantiles.size <= 4000 and np.allclose(quantiles.table()[0], ranges.SHARES * 99_999, atol=3000)
    assert quantiles.table()[0][:: len(ranges.SHARES) - 1] == [0, 99_999]


@pytest.mark.parametrize("side", [8, 16])
@pytest.mark.parametrize("mark, tags", [(np.nan, []), (-3.4e38, []), (-9999, [(42113, "s", 0, "-9999", True)])])
def test_missing_values_are_announced_and_stay_out_of_the_range(tmp_path, side, mark, tags):
    values = noise(side, side, dtype="f4", low=100, high=200)
    values[:, : side // 2] = mark
    images = load(write(tmp_path, {"a.tif": tiff(values, extratags=tags)}))
    assert 100 <= images.range[0] < images.range[1] <= 200 and "1 image with missing values" in said(images)
    assert not images.pixels[0][:, :4].any() and np.isfinite(images.values[0, :, 4:]).all()


def test_resizing_keeps_the_mean_and_makes_up_no_values(tmp_path):
    values = np.zeros((16, 32, 5), np.uint16)
    values[:, 13:] = np.arange(1, 6)
    write(tmp_path, {"a.npy": as_npy(values)})
    squashed, padded = load(tmp_path, fit="squash").values[0], load(tmp_path, fit="pad")
    assert np.allclose(squashed.mean(axis=(0, 1)), values.mean(axis=(0, 1)), rtol=0.02)
    assert squashed.min() == 0 and squashed.max(axis=(0, 1)).tolist() == [1, 2, 3, 4, 5]
    assert not padded.pixels[0][:2].any() and padded.pixels[0][2:6, -1].all() and "missing" not in said(padded)


def test_channels_are_never_dropped_unasked(tmp_path):
    with pytest.raises(UserError, match="the images have 5 channels"):
        load(write(tmp_path / "bands", {"a.npy": as_npy(noise(8, 8, 5))}), channels=3)
    files = {"a.tif": tiff(noise(8, 8)), "b.tif": tiff(noise(8, 8)), "c.tif": tiff(noise(8, 8, 3)), "d.png": 1}
    mixed = reasons(load(write(tmp_path / "mixed", files)), "unreadable")
    assert mixed["c.tif"].startswith("it has 3 channels of uint16") and "of uint8" in mixed["d.png"]


def test_floats_among_integers_do_not_train_as_black(tmp_path):
    files = {"a.tif": tiff(noise(8, 8)), "b.tif": tiff(noise(8, 8, seed=1))}
    images = load(write(tmp_path, files | {"c.tif": tiff(noise(8, 8, dtype="f4", high=1))}))
    assert names(images) == list(files) and "c.tif: it has 1 channel of float32" in images.objection()


@pytest.mark.parametrize("page_by_page", [False, True])
def test_pages_are_channels_only_if_asked(tmp_path, page_by_page):
    values = noise(5, 8, 8)
    if page_by_page:
        for page in values:
            tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    else:
        write(tmp_path, {"a.tif": tiff(values, metadata=None, **GREY)})
    assert np.array_equal(load(tmp_path).values[..., 0], values[:1]) and "further pages" in said(load(tmp_path))
    assert np.array_equal(first(load(tmp_path, channels=5).values), [values])


@pytest.mark.parametrize("values", [noise(8, 8), noise(8, 8, 3), noise(5, 8, 8, dtype="u1", high=256)])
def test_deep_images_among_pictures_stop_training_unless_the_loss_is_accepted(tmp_path, values):
    images = load(write(tmp_path, {"a.png": 100, "b.png": 101, "c.tif": tiff(values)}))
    assert images.range is None and "nearly black or lose channels (c.tif)" in images.objection()
    assert images.objection(may_reduce=True) is None


def test_a_set_of_the_first_rules_does_not_hide_that_loss(tmp_path):
    old = load(write(tmp_path, {"a.png": 100, "b.png": 101, "c.tif": tiff(noise(8, 8, 3))}))
    manifest, records = json.loads((old.folder / MANIFEST).read_bytes()), np.array(old.records)
    del manifest["rules"]
    records["remarks"] = 0
    write(old.folder, {MANIFEST: json.dumps(manifest), RECORDS: records.tobytes()})
    assert "nearly black or lose channels (c.tif)" in load(tmp_path, labels=False).objection()


def test_a_valid_tiff_that_a_picture_cannot_hold_is_not_called_damaged(tmp_path):
    write(tmp_path, {"a.tif": tiff(noise(8, 8, 3, dtype="f4"), photometric="rgb")})
    assert reasons(load(tmp_path, dtype="uint8"), "unreadable")["a.tif"].startswith("it has 3 channels of float32")


def test_a_16_bit_photo_with_a_colour_profile_is_a_picture(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    images = load(write(tmp_path, {"a.tif": tiff(np.full((8, 8, 3), 100 * 257, np.uint16), iccprofile=profile)}))
    assert images.range is None and labels_by_shade(images) == {100: None} and images.objection() is None
    dark = load(write(tmp_path, {"a.tif": tiff(noise(8, 8, 3), iccprofile=profile)}))
    assert "would be nearly black" in dark.objection()


def test_a_fourth_channel_is_never_silently_transparency(tmp_path):
    values = noise(8, 8, 4, dtype="u1", high=256)
    marked, bare = write(tmp_path / "a", {"a.tif": tiff(values)}), write(tmp_path / "b", {"a.npy": as_npy(values)})
    assert "read as transparency (--dataset.range 0,255" in said(load(marked))
    assert "If it is transparency, give --dataset.dtype uint8" in said(load(bare, channels=4))
    assert np.array_equal(load(marked, range="0,255").values, load(bare, channels=4).values)
    assert np.array_equal(load(bare, dtype="uint8").values, load(marked).values)


def test_dark_pictures_are_announced_with_a_remedy_that_works(tmp_path):
    mask = noise(8, 8, dtype="u1", high=2)
    assert "--dataset.range 0,1 would" in said(load(write(tmp_path, {"a.png": encoded(Image.fromarray(mask))})))
    assert np.array_equal(load(tmp_path, range="0,1").pixels[0][..., 0], mask * 255)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 12])
def test_a_preview_shows_each_channel_and_white_as_white(channels):
    shown = ranges.as_bytes(np.vstack([np.eye(channels), np.ones(channels)]).astype(np.float32) * 255)
    assert shown.shape[1] in (1, 3) and shown[:-1].max(axis=1).min() > 20 and (shown[-1] == 255).all()


def test_inspect_saves_the_values_in_their_own_units(tmp_path, capsys):
    values = noise(8, 8, 5, dtype="int16", low=-1024)
    data = write(tmp_path / "data", {"a.npy": as_npy(values)})
    imago("inspect", data, "--size", 8, "--save", tmp_path / "out", "--format", "tiff", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["shape"], report["dtype"], len(report["range"])) == ([8, 8, 5], "int16", 10)
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.tiff"), values)
    assert np.array_equal(load(tmp_path / "out").values, [values])
