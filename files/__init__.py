"""All that touches the disk or the network, one job a file. None of it is part of the method."""

from files.downloads import hub_file
from files.photos import (
    APPLE_FORMATS,
    MAX_PIXELS,
    find_photos,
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
