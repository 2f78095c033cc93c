"""The files that Pillow cannot open, or not whole: DICOM, deep TIFF and 12-bit JPEG."""

import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from saliency_cli.errors import ImageError, import_extra
from saliency_cli.imaging.depth import Samples, to_8_bit

Admit = Callable[[int, int], None]  # told the width and height before any pixel is read; may refuse

_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
_DICOM_CODECS = {  # common in scanners' archives, and beyond pydicom without plug-ins
    _JPEG_EXTENDED: "jpeg8_decode",
    "1.2.840.10008.1.2.4.57": "jpeg8_decode",  # lossless
    "1.2.840.10008.1.2.4.70": "jpeg8_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
}


def damaged(detail: str) -> ImageError:
    return ImageError("corrupt", f"It is damaged or cut short ({detail}). Copy it again.")


def read_dicom(file: BinaryIO, admit: Admit, flags: list[str]) -> Image.Image:
    pydicom = import_extra("pydicom", "dicom")
    dataset = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in dataset:
        message = "This DICOM file holds no picture, or is cut short. Leave it out with --exclude."
        raise ImageError("not_an_image", message)
    admit(dataset.Columns, dataset.Rows)
    file.seek(0)
    values = _first_frame(pydicom, file, dataset)
    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        return to_8_bit(Samples(pydicom.pixels.apply_color_lut(values, dataset)), flags)
    if values.ndim == 3:
        return to_8_bit(Samples(values, dataset.BitsStored), flags)

    def shared(group: str) -> Any:
        """Multi-frame files keep their rescale and window in a functional group."""
        frames = [*dataset.get("PerFrameFunctionalGroupsSequence", [])[:1]]
        frames += dataset.get("SharedFunctionalGroupsSequence", [])
        return next((frame[group][0] for frame in frames if frame.get(group)), dataset)

    values = pydicom.pixels.apply_modality_lut(values, shared("PixelValueTransformationSequence"))
    display = shared("FrameVOILUTSequence")
    if display.get("WindowCenter") is not None and display.get("WindowWidth"):
        centre, width = (float(np.ravel(value)[0]) for value in (display.WindowCenter, display.WindowWidth))
        values = _windowed(values.astype(np.float64), centre, width, display.get("VOILUTFunction"))
        flags.append("windowed")
    elif display.get("VOILUTSequence"):
        top = 2 ** display.VOILUTSequence[0].LUTDescriptor[2] - 1
        values = pydicom.pixels.apply_voi(values.astype(np.int64), dataset) / top
        flags.append("windowed")
    elif values.dtype != np.uint8 or dataset.BitsStored < 8:  # no display is specified: show all there is
        values = (values.astype(np.float64) - values.min()) / (float(values.max()) - float(values.min()) or 1)
        flags.append("stretched")
    return to_8_bit(Samples(values, white_is_zero=photometric == "MONOCHROME1"), flags)


def _first_frame(pydicom: ModuleType, file: BinaryIO, dataset: Any) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    frames = int(dataset.get("NumberOfFrames") or 1)
    decoder = _DICOM_CODECS.get(syntax)
    if decoder is None or (syntax == _JPEG_EXTENDED and dataset.BitsStored == 8):
        if syntax in pydicom.uid.MPEGTransferSyntaxes:
            raise ImageError("unsupported", "This DICOM file holds a video. Export a frame.")
        # Given the file, pydicom reads one frame of a stack that may run to gigabytes.
        by_frame = frames > 1 and not syntax.is_deflated
        return pydicom.pixels.pixel_array(file if by_frame else pydicom.dcmread(file), index=0)
    import imagecodecs

    data = pydicom.encaps.get_frame(pydicom.dcmread(file).PixelData, 0, number_of_frames=frames)
    if b"\xff\xd9" not in data:
        raise damaged("the frame has no end")
    values = getattr(imagecodecs, decoder)(data)
    if dataset.PixelRepresentation:  # the codecs know no sign
        spare = 16 - dataset.BitsStored
        return (values.astype(np.uint16) << spare).view(np.int16) >> spare
    if dataset.PhotometricInterpretation == "YBR_FULL":
        return pydicom.pixels.convert_color_space(values, "YBR_FULL", "RGB")
    return values


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """DICOM's window functions (PS3.3 C.11.2), onto 0 to 1."""
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.clip((values - centre) / width + 0.5, 0, 1)


def read_deep_tiff(file: BinaryIO, admit: Admit, flags: list[str]) -> Image.Image:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        if not tiff.pages:
            raise damaged("the TIFF has no page")
        page = tiff.pages.first
        admit(page.imagewidth, page.imagelength)
        if page.photometric > 2 or page.axes not in ("YX", "YXS", "SYX"):
            raise ImageError("unsupported", "This kind of TIFF is neither grey nor RGB. Export it as RGB.")
        values = np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else np.atleast_3d(page.asarray())
        colours = 3 if page.photometric == 2 else 1
        alpha = page.extrasamples[0] if page.extrasamples else 0  # 0 unspecified, 1 premultiplied, 2 plain
        if colours == 1 and not alpha and values.shape[2] > 1:
            if values.shape[2] != 3:
                raise ImageError("unsupported", f"It has {values.shape[2]} bands. Export grey or RGB.")
            colours = 3  # as GDAL writes colour by default
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 16
        samples = Samples(values[..., : colours + bool(alpha)], bits, page.photometric == 0, alpha == 1)
        image = to_8_bit(samples, flags)
        image.info["icc_profile"] = page.tags.valueof("InterColorProfile")
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image


def read_deep_jpeg(file: BinaryIO, admit: Admit, flags: list[str]) -> Image.Image:
    import imagecodecs

    data, position, exif = file.read(), 2, b""
    while True:  # through the segments, up to the frame header
        marker, length = struct.unpack_from(">xBH", data, position)
        body = data[position + 4 : position + 2 + length]
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            break
        exif = body if body.startswith(b"Exif") else exif
        position += 2 + length
    bits, height, width = struct.unpack_from(">BHH", body)
    admit(width, height)
    if bits <= 8 or b"\xff\xd9" not in data[position:]:  # this decoder would fill in what is missing
        raise damaged("the JPEG is incomplete")
    image = to_8_bit(Samples(imagecodecs.jpeg8_decode(data), bits), flags)
    if exif:
        image.info["exif"] = exif
    return image
