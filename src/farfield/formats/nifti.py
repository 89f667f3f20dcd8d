"""NIfTI, by nibabel."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.wrapstruct import WrapStructError

from farfield.core.errors import InputError
from farfield.formats.base import Format
from farfield.formats.rasters import Source
from farfield.formats.volumes import Volume, check_geometry, unit_of

PLACEMENT = "qform_code sform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z srow_x srow_y srow_z"


class Nifti(Format):
    suffixes = (".nii.gz", ".nii")
    scans = True

    def count_pixels(self, path: Path) -> int:
        scan: Any = nib.load(path)
        return math.prod(scan.shape)

    def read_scan(self, source: Source, most_volumes: int) -> Volume:
        path, content = source.path, source.content
        try:
            scan: Any = _from_bytes(content) if isinstance(content, bytes) else nib.load(path)
            if isinstance(scan, nib.Cifti2Image):
                raise InputError(f"{path} is CIFTI, which holds values on a surface and no volume: remove it.")
            check_geometry(path, scan.shape, scan.affine, most_volumes)
            voxels = scan.get_fdata(dtype=np.float32, caching="unchanged")
            return Volume(scan, np.moveaxis(voxels.reshape(*(*scan.shape, 1, 1)[:3], -1), 3, 0))
        except InputError:
            raise
        except (OSError, EOFError, ValueError, TypeError, zlib.error, ImageFileError, WrapStructError) as error:
            if "w2 should be positive" in str(error):
                raise InputError(f"{path} has an invalid quaternion in its header: convert it again.") from error
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is cut off or not NIfTI ({cause}): copy or convert it again.") from error
        except nib.spatialimages.HeaderDataError as error:
            raise InputError(f"{path} has a damaged header ({error}): convert it again.") from error

    def write_mask(self, path: Path, labels: np.ndarray, scan: Any) -> None:
        mask = type(scan)(labels, None)
        for name in PLACEMENT.split():  # copied unread, since an unused quaternion may be invalid
            mask.header[name] = scan.header[name]
        mask.header["pixdim"][:4] = scan.header["pixdim"][:4]
        mask.header["xyzt_units"] = unit_of(scan)
        nib.save(mask, path)


def _from_bytes(content: bytes) -> Any:
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    return (nib.Nifti2Image if content[4:7] == b"n+2" else nib.Nifti1Image).from_bytes(content)
