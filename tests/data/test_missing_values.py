import numpy as np

from tests.data.files import tiff
from trainer.data.cutting import cut
from trainer.data.entries import Remark
from trainer.data.framing import Depth, Framing

GDAL_NODATA = 42113


def test_a_patch_counts_the_no_data_value_as_missing():
    scene = np.full((8, 16), 300, np.int16)
    scene[2, 11] = -9999
    content = tiff(scene, extratags=[(GDAL_NODATA, "s", 0, "-9999", True)])
    (row,) = cut(content, Framing(8, 8, 1, "patches", depth=Depth("int16", 1)))
    values = np.hstack([np.frombuffer(patch.pixels, "<f4").reshape(8, 8) for *_, patch in row])
    assert np.array_equal(np.isnan(values), scene == -9999)
    assert [patch.remarks for *_, patch in row] == [0, Remark.MISSING_VALUES]
