"""DICOM files, shown as a viewer would show them."""

from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from saliency_cli.errors import ImageError, import_extra
from saliency_cli.imaging.depth import Samples, to_8_bit
from saliency_cli.imaging.special import Admit, damaged

_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
_DICOM_CODECS = {  # common in scanners' archives, and beyond pydicom without plug-ins
    _JPEG_EXTENDED: "jpeg8_decode",
    "1.2.840.10008.1.2.4.57": "jpeg8_decode",  # lossless
    "1.2.840.10008.1.2.4.70": "jpeg8_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
}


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
