"""All that touches the disk or the network, one job a file. None of it is part of the method.

The names in `__all__` are public. All else in this package is internal, and may change.
"""

from files.downloads import hub_file
from files.folders import find_photos
from files.photos import (
    APPLE_FORMATS,
    MAX_PIXELS,
    open_photo,
    open_photos,
    to_image,
    to_pixels,
    to_rgb,
)
from files.writes import write, write_image, write_tensors

__all__ = [
    "APPLE_FORMATS",
    "MAX_PIXELS",
    "find_photos",
    "hub_file",
    "open_photo",
    "open_photos",
    "to_image",
    "to_pixels",
    "to_rgb",
    "write",
    "write_image",
    "write_tensors",
]
