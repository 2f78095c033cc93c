"""Which files count as images. No imaging library here: a rerun with nothing to do stays quick."""

import os

# Raster formats only. Pillow would also open EPS, by running Ghostscript.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif jif pjpeg mpo png apng webp tif tiff bmp gif avif avifs "  # noqa: SIM905
    "jp2 j2k jpx ppm pgm pbm pnm heic heif hif dcm dicom".split()
)
HEADER_BYTES = 132
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def sniff(header: bytes) -> str | None:
    """The formats that need more than Pillow, and PNG, by their first bytes."""
    if header[128:132] == b"DICM":
        return "DICOM"
    if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header[:40]:
        return "HEIF"
    if header[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return "TIFF"
    return "JPEG" if header.startswith(b"\xff\xd8\xff") else "PNG" if header.startswith(b"\x89PNG") else None


def looks_like_image(path: str) -> bool:
    """By extension; by content where there is none, as is usual for DICOM."""
    extension = os.path.splitext(path)[1][1:].lower()
    if extension and not extension.isdecimal():
        return extension in EXTENSIONS
    try:
        with open(path, "rb") as file:
            return os.path.basename(path) != "DICOMDIR" and sniff(file.read(HEADER_BYTES)) is not None
    except OSError:
        return False
