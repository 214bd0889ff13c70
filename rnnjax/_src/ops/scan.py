"""`rnnjax.scan` is `jax.lax.scan` on the fast kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.compiler.hoisting import Step
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.cpu.native_scan import native_scan
from rnnjax._src.ops.cuda import cards, driver
from rnnjax._src.ops.cuda.device_scan import TooManyRowsError, device_scan
from rnnjax._src.ops.kernel import note_fallback
from rnnjax._src.ops.native.steps import ScanOptions
from rnnjax._src.ops.placement import default_platform
from rnnjax._src.ops.portable.time_loop import portable_scan

_KERNELS = ("auto", "fused", "persistent", "scan", "autodiff")
_HARDWARE = {"fused": "a CPU", "persistent": "an NVIDIA GPU"}
_FEWEST_FEATURES = 2  # the native kernel's vectors lie along the features, so with fewer, XLA's along the batch win


def scan(
    f: Step,
    init: PyTree[Array],
    xs: PyTree[Array] = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    kernel: str = "auto",
) -> tuple[PyTree[Array], PyTree[Array]]:
    """Scans a step over time as `jax.lax.scan` does, and compiles it and its gradient into a native kernel.

    Args:
        f: maps `(carry, x)` to `(carry, y)` for a whole batch. The weights are whatever it closes over.
        init: the first carry, whose arrays lead with the batch.
        xs: the inputs, whose arrays are [time, batch, ...].
        length: the number of steps, if there are no inputs to tell it.
        reverse: go from the last step to the first.
        unroll: as in `jax.lax.scan`, wherever the loop is JAX's.
        kernel: "fused" on a CPU and "persistent" on an NVIDIA GPU are the native kernel, or an error that names what
            prevents it. "scan" is a loop in JAX with a cheaper gradient, and "autodiff" is `jax.lax.scan` itself.
            "auto" takes the first of these that can run, and says once why if that is not the native one.

    Returns:
        The last carry, and every step's `y` stacked along a first axis.

    Examples:
        >>> u = jnp.eye(8) / 2
        >>> def step(h, x):
        ...     h = jnp.tanh(x + h @ u)
        ...     return h, h
        >>> h, ys = scan(step, jnp.zeros((4, 8)), jnp.ones((10, 4, 8)))
        >>> ys.shape
        (10, 4, 8)
    """
    if kernel not in _KERNELS:
        raise ConfigError(f"scan: unknown kernel {kernel!r}. {suggest(kernel, _KERNELS)}")
    time = _steps(xs, length)
    if kernel == "autodiff" or not time:  # without a clear length, JAX explains what is wrong
        return jax.lax.scan(f, init, xs, length, reverse, unroll)
    init, xs = jax.tree.map(jnp.asarray, (init, xs))

    native = _native_kernel(kernel)
    if kernel == "auto" and _features(init) < _FEWEST_FEATURES:
        return jax.lax.scan(f, init, xs, length, reverse, unroll)
    if native is not None:
        options = ScanOptions(time, time_axis=0, reverse=bool(reverse), only_native=kernel != "auto")
        results = _scan_natively(native, f, init, xs, options)
        if results is not None:
            return results
    return portable_scan(f, init, xs, time=time, reverse=reverse, unroll=unroll)


def _native_kernel(kernel: str) -> str | None:
    """Returns the native kernel that a name stands for on this platform, or None if the loop is left to JAX."""
    platforms = {"persistent": driver.platform(), "fused": "cpu"}
    available = [name for name, platform in platforms.items() if platform == default_platform()]
    if kernel == "auto" and available:
        return available[0]
    if kernel in available:
        return kernel
    if kernel in _HARDWARE:
        raise ConfigError(f"scan: kernel {kernel!r} cannot run here: it needs {_HARDWARE[kernel]}. Use 'auto'.")
    return None


def _scan_natively(
    kernel: str, step: Step, carry: PyTree[Array], xs: PyTree[Array], options: ScanOptions
) -> tuple[PyTree[Array], PyTree[Array]] | None:
    """Scans with a native kernel. If that cannot run the step, returns None, or raises if it was asked for by name."""
    on_cpu = kernel == "fused"
    try:
        if on_cpu:
            return native_scan(step, carry, xs, None, options)
        return device_scan(step, carry, xs, None, options, cards.present_card())
    except TooManyRowsError:  # JAX's loop is the faster one here, so there is nothing to say
        return None
    except (UnsupportedError, BuildError) as error:
        if options.only_native:
            raise ConfigError(f"scan: kernel {kernel!r} cannot run this step, since {error}. Use 'auto'.") from None
        if isinstance(error, UnsupportedError) or not on_cpu:  # a CPU's missing compiler has been noted already
            note_fallback(f"rnnjax.scan cannot compile this step, since {error}")
        return None


def _steps(xs: PyTree[Array], length: int | None) -> int | None:
    """Returns the number of steps, or None if the arguments do not agree on one."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add((length,))
    if len(lengths) != 1 or lengths == {()}:
        return None
    ((steps,),) = lengths
    return steps


def _features(carry: PyTree[Array]) -> int:
    """Returns the most numbers that an array of the carry has in one row."""
    return max((leaf.size // len(leaf) for leaf in jax.tree.leaves(carry) if leaf.ndim and leaf.size), default=0)
