"""The geometry of sliding windows, which convolution and pooling share."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from popxl._ir.spec import Shape
from popxl.errors import popart_exception

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]


class Window(NamedTuple):
    """How a kernel slides along one spatial axis, which is padded `before` and `after`."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        """The extent that one position of the kernel covers."""
        return self.dilation * (self.size - 1) + 1

    def positions(self, extent: int) -> int:
        """How often the kernel fits along an axis of `extent`."""
        return (extent + self.before + self.after - self.reach) // self.stride + 1

    def padded_for(self, extent: int, pad_type: PadType) -> "Window":
        """This window with the padding that `pad_type` asks for."""
        if pad_type == "not_set":
            return self
        last_start = (extent - 1) // self.stride * self.stride
        total = 0 if pad_type == "valid" else max(last_start + self.reach - extent, 0)
        before = total // 2 if pad_type == "same_upper" else total - total // 2
        return self._replace(before=before, after=total - before)

    def tap(self, index: int, extent: int) -> slice:
        """What one element of the kernel meets, at each position, of an axis of `extent` once padded."""
        start = index * self.dilation
        return slice(start, start + (self.positions(extent) - 1) * self.stride + 1, self.stride)


Windows = tuple[Window, ...]


def filled(values: Iterable[int] | None, length: int, default: int) -> Shape:
    """`values`, cut or filled with `default` to `length` entries."""
    given = () if values is None else tuple(map(int, values))
    return (*given, *[default] * length)[:length]


def windows(
    kernel: Shape, stride: Iterable[int] | None, dilation: Iterable[int] | None, padding: Iterable[int] | None
) -> Windows:
    """A window for each axis of `kernel`. `padding` lists all the beginnings, then all the ends."""
    n = len(kernel)
    strides, dilations, pads = filled(stride, n, 1), filled(dilation, n, 1), filled(padding, 2 * n, 0)
    if min((*strides, *dilations), default=1) < 1:
        raise popart_exception(f"The stride {strides} and the dilation {dilations} must be positive.")
    return tuple(map(Window, kernel, strides, dilations, pads[:n], pads[n:]))


def output_extents(shape: Shape, sliding: Windows) -> Shape:
    """The spatial extents of the result for data of `shape`, `(N, C, *spatial)`."""
    return tuple(window.positions(extent) for window, extent in zip(sliding, shape[2:], strict=True))


def transposed_extents(shape: Shape, sliding: Windows) -> Shape:
    """The spatial extents that `output_extents` turns into those of `shape`; the least, if several do."""
    return tuple(
        window.stride * (extent - 1) + window.reach - window.before - window.after
        for window, extent in zip(sliding, shape[2:], strict=True)
    )


def check_fits(shape: Shape, sliding: Windows) -> None:
    """Require the kernel to be no larger than the padded data."""
    if min(output_extents(shape, sliding), default=1) < 1:
        reach = tuple(window.reach for window in sliding)
        raise popart_exception(f"A kernel that covers {reach} does not fit in the padded data {shape[2:]}.")
