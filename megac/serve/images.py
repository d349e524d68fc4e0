"""Images, which come only as data URLs: the server fetches nothing."""

import base64
import io
import threading
from typing import Any

from PIL import Image, ImageOps

from megac.serve.protocol import ImageUrl
from megac.serve.refusals import ApiError

MOST_IMAGES = 16
MOST_PIXELS = 1 << 25  # of all the images of a request together
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LOW_DETAIL = (512, 512)


class Eyes:
    """A model's processor. It sets its tokenizer's padding as it goes, so it takes one request at a time."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._lock = processor, threading.Lock()

    def inputs(self, text: str, urls: dict[str, ImageUrl]) -> dict[str, Any]:
        """The model's inputs, on the CPU. `urls` has each image under its place in the request."""
        if len(urls) > MOST_IMAGES:
            raise ApiError(f"The request has {len(urls)} images, of at most {MOST_IMAGES}. Send fewer.", "messages")
        with self._lock:
            images, room = [], MOST_PIXELS
            for place, url in urls.items():
                images.append(image := _decoded(url.url, place, room))
                room -= image.width * image.height
                if url.detail == "low":
                    image.thumbnail(_LOW_DETAIL)
            try:
                return dict(
                    self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
                )
            except Exception as error:  # Processors raise many kinds, as for an image token with no image.
                cause = f"{type(error).__name__}: {error!s:.300}"
                raise ApiError(f"The model's processor refuses this prompt ({cause}).", "messages") from None


def _decoded(url: str, place: str, most_pixels: int) -> Image.Image:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        message = f"{place} is not a data URL, and the server fetches nothing. Send data:image/png;base64,..."
        raise ApiError(message, place, code="invalid_image_url")
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)  # This reads only the header.
        if image.width * image.height <= most_pixels:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        pass
    except Exception:  # Pillow's decoders raise many kinds.
        message = f"{place} is broken, or is none of {', '.join(_FORMATS)} in base64. Encode it again."
        raise ApiError(message, place, code="invalid_image") from None
    message = f"{place} takes the request's images past {MOST_PIXELS:,} pixels in all. Scale them down."
    raise ApiError(message, place, code="image_too_large")
