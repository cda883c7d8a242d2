"""Scales a large picture down before it leaves the rank."""

import base64
import contextlib
import io
from typing import Any

_KINDS = ("image/png", "image/jpeg")
_MOST_CHARACTERS = 1 << 20
_LONGEST_SIDE = 1600


def scaled(data: dict[str, Any]) -> dict[str, Any]:
    """`data` is the MIME bundle of a display, with its images in base64."""
    pictures = [data[kind] for kind in _KINDS if isinstance(data.get(kind), str)]
    if sum(map(len, pictures)) > _MOST_CHARACTERS:
        # What Pillow cannot read goes as it is, and the kernel says so if that is too large.
        with contextlib.suppress(Exception):
            small = _smaller(base64.b64decode(pictures[0]))
            return {kind: each for kind, each in data.items() if kind not in _KINDS} | small
    return data


def _smaller(encoded: bytes) -> dict[str, str]:
    from PIL import Image, ImageOps  # imported here, since few ranks need it

    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if len(lossless := _encoded(picture, "png")) <= _MOST_CHARACTERS:
        return {"image/png": lossless}
    white = Image.new("RGBA", picture.size, "white")
    flat = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    return {"image/jpeg": _encoded(flat, "jpeg")}


def _encoded(picture: Any, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()
