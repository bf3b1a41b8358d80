"""Which files are images, archives and tables, and what to do about the formats that are none of these."""

import re


def endings(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\.({pattern})$", re.IGNORECASE)


PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
PICTURES = "jpe?g|jpe|jfif|mpo|a?png|webp|tiff?|svs|bmp|gif|avif|hei[cf]|hif|p[bgpn]m|jp2"
PICTURE, ARRAY, SUFFIX = endings(PICTURES), endings("np[yz]"), endings(f"{PICTURES}|np[yz]")
ARCHIVE = endings(r"zip|tar(\.(gz|bz2|xz))?|tgz")
SHARD = re.compile(r"(?<!metadata)\.parquet$|\.arrow$", re.IGNORECASE)
TABLE = endings("csv|tsv|txt|jsonl?|ndjson|parquet|xls[xm]?|ods")
HEIC_SIGNATURE = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|GIF8[79]a|.{4}ftypavi[fs]|"
    + HEIC_SIGNATURE.pattern,
    re.DOTALL,
)
SIGNATURE_BYTES = 132
PIXEL_LIMIT = 500_000_000  # the largest pixel-shift cameras give 400 megapixels
TOO_LARGE = f"larger than the limit of {PIXEL_LIMIT // 10**6} megapixels, which only a TIFF read in patches may pass"

AS_ARRAY = "save the images with numpy.save, as one array (N, H, W[, C])"
DICOM = "a DICOM file; convert it to TIFF or .npy, for example with pydicom"
PICKLE = f"a pickle, which is never loaded because it can run code; if you trust it, load it and {AS_ARRAY}"
FOREIGN_NAMES = {
    # Most of these are TIFF files inside, whose first picture is a thumbnail.
    endings("cr[23w]|nef|nrw|arw|sr[2fw]|dng|orf|rw2|raf|pef|3fr|iiq|erf"): "a camera RAW file; export it as TIFF",
    endings("dcm|dicom"): DICOM,
    endings("pkl|pickle|pth?"): PICKLE,
    re.compile(r"idx\d[-.]ubyte(\.gz)?$"): f"an IDX file, as MNIST comes in; load it with torchvision and {AS_ARRAY}",
    endings("h5|hdf5?|mat|nc"): f"an HDF5, MATLAB or NetCDF file; {AS_ARRAY}",
    endings(r"nii(\.gz)?|mha|nrrd|fits?|mrc"): f"a NIfTI, FITS or similar volume; cut it into slices and {AS_ARRAY}",
    endings("mdb|tfrecords?"): "an LMDB or TFRecord database; write its images out as files",
    endings(r"7z|rar|zst|z\d\d|zip\.\d+"): "an archive of another kind than a single zip or tar; unpack it first",
    endings("exr|hdr|psd|svg|jxl|tga|dds|czi|nd2"): "an image format that is not read; convert it to TIFF or PNG",
    endings("mp4|mov|avi|mkv|webm"): "a video; write its frames out as files, for example with ffmpeg",
}
FOREIGN_STARTS = {re.compile(rb".{128}DICM", re.DOTALL): DICOM, re.compile(rb"\x80[\x02-\x05]"): PICKLE}


def foreign_format(name: str = "", start: bytes = b"") -> str:
    """What a file in a well-known format that is not read is, and the way forward. Empty for any other file."""
    by_name = (advice for pattern, advice in FOREIGN_NAMES.items() if pattern.search(name))
    return next(by_name, "") or next((advice for pattern, advice in FOREIGN_STARTS.items() if pattern.match(start)), "")
