"""Which files are images."""

import re

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|tiff?|bmp|gif|avif|hei[cf]|hif|p[bgpn]m|jp2)$", re.IGNORECASE)
# Most of these are TIFF files inside, whose first picture is a thumbnail.
RAW_SUFFIX = re.compile(r"\.(cr[23w]|nef|nrw|arw|sr[2fw]|dng|orf|rw2|raf|pef|3fr|iiq|erf)$", re.IGNORECASE)
HEIC_SIGNATURE = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|GIF8[79]a|.{4}ftypavi[fs]|"
    + HEIC_SIGNATURE.pattern,
    re.DOTALL,
)
SIGNATURE_BYTES = 16
PIXEL_LIMIT = 500_000_000  # the largest pixel-shift cameras give 400 megapixels
