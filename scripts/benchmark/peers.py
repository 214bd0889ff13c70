"""Builds the same update in PyTorch, Flax and Keras. Each reuses one batch that is already on the device."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmark.workloads import Workload

if TYPE_CHECKING:
    from jax.stages import Compiled


class Peer(NamedTuple):
    """A peer trains a workload in another library."""

    run: Callable[[int], None]  # does that many updates and waits for them
    peak_bytes: Callable[[], int | None] = lambda: None


def program_bytes(compiled: "Compiled") -> int | None:
    """Returns the bytes that a compiled JAX program holds while it runs, if the backend can tell."""
    use = compiled.memory_analysis()
    if not use:
        return None
    return use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def torch_peer(workload: Workload, cell: str, device: str = "cpu", half: bool = False, graph: bool = False) -> Peer:
    """Builds the update in PyTorch. With `graph` it is one CUDA graph, so that the host's speed does not count."""
    import torch

    on_gpu = device == "cuda"
    if on_gpu:
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN's own layers use by default
        torch.cuda.reset_peak_memory_stats()
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[cell]
    stacks = [kind(*stack, batch_first=True, bidirectional=workload.bidirectional) for stack in workload.stacks()]
    layers = torch.nn.ModuleList(stacks).to(device)
    head = torch.nn.Linear(workload.sizes[-1] * workload.directions, 1).to(device)
    optimizer = torch.optim.Adam([*layers.parameters(), *head.parameters()], 1e-3, fused=True, capturable=graph)
    x, y = (torch.from_numpy(array).to(device) for array in workload.data().values())

    def update() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=half, cache_enabled=not graph):
            h = x
            for layer in layers:
                h, _ = layer(h)
            loss = torch.nn.functional.mse_loss(head(h[:, -1]), y)
        loss.backward()
        optimizer.step()

    if graph:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                update()
        torch.cuda.synchronize()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            update()

    def run(updates: int) -> None:
        for _ in range(updates):
            if graph:
                captured.replay()
            else:
                update()
        if on_gpu:
            torch.cuda.synchronize()

    return Peer(run, lambda: torch.cuda.max_memory_allocated() if on_gpu else None)


def flax_peer(workload: Workload, cell: str) -> Peer:
    """Builds the update from Flax's own cells and optax, as one compiled program."""
    import jax
    import optax
    from flax import nnx

    from rnnjax._src.runtime.jax_scope import jax_scope

    rngs = nnx.Rngs(0)
    kind = {"lstm": nnx.OptimizedLSTMCell, "gru": nnx.GRUCell}[cell]
    widths = [workload.inputs, *workload.sizes]
    layers = [nnx.RNN(kind(inputs, size, rngs=rngs)) for inputs, size in zip(widths, workload.sizes, strict=False)]
    model = nnx.List([*layers, nnx.Linear(widths[-1], 1, rngs=rngs)])
    graph = nnx.graphdef(model)
    params = nnx.state(model, nnx.Param)
    rest = nnx.state(model, nnx.Not(nnx.Param))
    optimizer = optax.adam(1e-3)

    def loss(params: nnx.State, x: jax.Array, y: jax.Array) -> jax.Array:
        modules: Any = nnx.merge(graph, params, rest, copy=True)
        for depth in range(len(layers)):
            x = modules[depth](x)
        return ((modules[-1](x[:, -1]) - y) ** 2).mean()

    # Flat lists spare every call the Python work of flattening an nnx.State.
    state, structure = jax.tree.flatten((params, optimizer.init(params)))

    def step(leaves: list[jax.Array], x: jax.Array, y: jax.Array) -> list[jax.Array]:
        params, moments = jax.tree.unflatten(structure, leaves)
        updates, moments = optimizer.update(jax.grad(loss)(params, x, y), moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), moments))

    x, y = jax.device_put(list(workload.data().values()))
    with jax_scope():
        compiled = jax.jit(step, donate_argnums=0).lower(state, x, y).compile()

    def run(updates: int) -> None:
        for _ in range(updates):
            state[:] = compiled(state, x, y)
        jax.block_until_ready(state)

    return Peer(run, lambda: program_bytes(compiled))


def keras_peer(workload: Workload, cell: str) -> Peer:
    """Builds the update in Keras, on its JAX backend."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    kind = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[cell]
    last = len(workload.sizes) - 1
    layers = [kind(size, return_sequences=depth < last) for depth, size in enumerate(workload.sizes)]
    model = keras.Sequential([keras.Input((workload.time, workload.inputs)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    x, y = workload.data().values()

    def run(updates: int) -> None:
        for _ in range(updates):
            model.train_on_batch(x, y)

    return Peer(run)


PEERS: dict[str, Callable[..., Peer]] = {"torch": torch_peer, "flax": flax_peer, "keras": keras_peer}
