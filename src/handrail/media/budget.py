"""A bound on the memory of the images that a user's hooks decode, however many requests run those hooks at once."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import OverloadedError

if TYPE_CHECKING:
    import PIL.Image

T = TypeVar("T")

DECODED_AT_ONCE = 2
WAIT_BYTES = 256 << 20  # while other hooks hold more than this, a hook waits before it decodes
REFUSE_BYTES = 1 << 30  # while they hold more than this, even after that wait, its request is refused as overload
PATIENCE_SECONDS = 5.0  # how long other hooks wait for one hook to let go of its images
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB


class _Holder:
    """The images of one call of a hook. They count for as long as anything keeps them alive."""

    def __init__(self, budget: "ImageBudget") -> None:
        self.budget = budget
        self.images: weakref.WeakValueDictionary[int, PIL.Image.Image] = weakref.WeakValueDictionary()
        self.is_running, self.is_decoding = True, False
        self.last_active = time.monotonic()

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_PIXEL * sum(image.width * image.height for image in list(self.images.values()))


_holder: ContextVar[_Holder | None] = ContextVar("image_holder", default=None)


class ImageBudget:
    """The memory that hooks' decoded images take, and the turns in which hooks decode. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: list[_Holder] = []  # those that have decoded something, oldest first

    def run(self, hook: Callable[[], T]) -> T:
        """Run a hook, whose calls of `within_budget` then count towards this budget."""
        token = _holder.set(holder := _Holder(self))
        try:
            return hook()
        finally:
            holder.is_running = False
            _holder.reset(token)

    def _take_turn(self, holder: _Holder) -> bool:
        """Return whether the holder may decode an image now. Raise OverloadedError if others hold far too much.

        The oldest running holder never waits for memory, so that hooks cannot deadlock.
        """
        with self._lock:
            holder.last_active = now = time.monotonic()
            self._holders = [each for each in self._holders if each.is_running or each.images]
            others = [each for each in self._holders if each is not holder]
            recent = [each for each in self._holders if now - each.last_active < PATIENCE_SECONDS]
            is_oldest = holder is next((each for each in recent if each.is_running), None)
            has_room = is_oldest or sum(each.nbytes for each in recent) < WAIT_BYTES
            if not has_room or sum(each.is_decoding for each in others) >= DECODED_AT_ONCE:
                return False
            if sum(each.nbytes for each in others) > REFUSE_BYTES:
                raise OverloadedError("The hooks of unfinished requests hold too many images. Try again shortly.")
            holder.is_decoding = True
            self._holders += [] if holder in self._holders else [holder]
            return True


def within_budget(decode: Callable[[], "PIL.Image.Image"]) -> "PIL.Image.Image":
    """Decode an image, once there is room for it. Outside a hook there is no limit."""
    if (holder := _holder.get()) is None:
        return decode()
    while not holder.budget._take_turn(holder):
        check_cancelled()
        time.sleep(0.02)
    try:
        image = decode()
        count_images([image])
        return image
    finally:
        holder.is_decoding, holder.last_active = False, time.monotonic()


def count_images(sources: Iterable[Any]) -> None:
    """Count the decoded images among `sources` towards the running hook's budget, and ignore the other values.

    This covers images that the hook made by other means and put into its request.
    """
    if holder := _holder.get():
        with holder.budget._lock:
            holder.images.update({id(source): source for source in sources if hasattr(source, "getbands")})
