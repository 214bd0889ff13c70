import jax
import numpy as np
import optax
import pytest

from rnnjax._src.engine.optimizers import OPTIMIZERS
from rnnjax._src.engine.sharding import Devices


def optimizer(kind, **keys):
    return OPTIMIZERS.classes[kind](type=kind, **keys)


@pytest.mark.parametrize(
    "kind, name, keys",
    [
        ("sgd", "SGD", {}),
        ("sgd", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("adam", "Adam", {"weight_decay": 0.1}),
        ("adamw", "AdamW", {}),
        ("adagrad", "Adagrad", {}),
        ("rmsprop", "RMSprop", {}),
    ],
)
@pytest.mark.parametrize("clips", [{}, {"clip_value": 1.0, "clip_norm": 1.5, "clip_weights": 0.8}])
def test_updates_match_pytorch(kind, name, keys, clips):
    torch = pytest.importorskip("torch")
    spec, rng = optimizer(kind, lr=0.05, **keys, **clips), np.random.default_rng(0)
    params = {"a/w": rng.normal(size=(3, 2)).astype("f4"), "b": rng.normal(size=4).astype("f4")}
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in params.items()}
    theirs, state, update = (
        getattr(torch.optim, name)(tensors.values(), 0.05, **keys),
        spec.init(params),
        jax.jit(spec.update),
    )
    for step in range(5):
        grads = {key: rng.normal(size=value.shape).astype("f4") for key, value in params.items()}
        params, state = update(spec.values(5), step, spec.clipped(spec.values(5), grads, Devices().norm), state, params)
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[key])
        if clips:
            torch.nn.utils.clip_grad_value_(tensors.values(), 1.0)
            torch.nn.utils.clip_grad_norm_(tensors.values(), 1.5)
        theirs.step()
        for tensor in tensors.values() if clips else ():
            tensor.data.clamp_(-0.8, 0.8)
    for key, tensor in tensors.items():
        np.testing.assert_allclose(params[key], tensor.detach().numpy(), atol=2e-5)


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("constant", lambda step: np.full(len(step), 0.3)),
        ("cosine", optax.cosine_decay_schedule(0.3, 40, 0.1)),
        ("linear", optax.linear_schedule(0.3, 0.03, 40)),
        ("exponential", optax.exponential_decay(0.3, 40, 0.1)),
    ],
)
def test_a_schedule_with_traced_values_matches_optax(schedule, expected):
    spec = optimizer("adam", lr=0.3, schedule=schedule, warmup=10, final_lr_fraction=0.1)
    rates = jax.jit(spec.learning_rate)(spec.values(50), np.arange(50))
    np.testing.assert_allclose(rates, np.r_[0.03 * np.arange(1, 11), expected(np.arange(40))], rtol=1e-5)


def test_the_state_has_flat_names_of_our_own():
    assert set(optimizer("adamw").init({"a/w": np.zeros(2)})) == {"count", "mu/a/w", "nu/a/w"}
