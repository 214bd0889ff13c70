"""Each matrix-state cell is compared with a float64 loop written from its paper's equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same_params, config, sequences

import rnnjax
from rnnjax._src.api.sources import generated_sources
from rnnjax._src.nn.conformance_cases import MATRIX_CASES
from rnnjax._src.ops.conformance import disagreement

HEADS = 2
X = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.logaddexp(0, x)


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def convolved(p, x, name, heads=HEADS):
    columns = zip((x @ p[f"w_{name}"]).T, p[f"conv_{name}"].T, strict=True)
    mixed = np.array([np.convolve(column, taps[::-1])[: len(x)] for column, taps in columns]).T
    return silu(mixed + p[f"conv_b_{name}"]).reshape(len(x), heads, -1)


def each_head(loop, *arrays):
    return np.stack([list(loop(*(array[:, head] for array in arrays))) for head in range(HEADS)], axis=1)


def linear_attention(q, k, v, decay):
    state = np.zeros((k.shape[1], v.shape[1]))
    for t in range(len(q)):
        state = np.diag(decay[t] * np.ones(len(state))) @ state + np.outer(k[t], v[t])
        yield q[t] @ state


def step_size_and_decay(p, x):
    dt = softplus(x @ p["w_dt"] + p["b_dt"] + np.log(np.expm1([10**-2.5, 10**-1.5])))
    return dt, np.exp(-dt * np.exp(p["log_a"]) * [4.75, 12.25])


def mamba2(p, x):
    c, b = (convolved(p, x, name, heads=1).repeat(HEADS, 1) for name in "qk")
    u = convolved(p, x, "v")
    dt, decay = step_size_and_decay(p, x)
    y = each_head(linear_attention, c, b, dt[..., None] * u, decay) + p["skip"][:, None] * u
    return rms(y.reshape(len(x), -1) * silu(x @ p["w_gate"])) * p["scale"]


def gla(p, x):
    q, k, v = (convolved(p, x, name) for name in "qkv")
    decay = sigmoid(x @ p["w_low"] @ p["w_decay"] + p["b_decay"]).reshape(k.shape) ** (1 / 16)
    reads = each_head(linear_attention, q / np.sqrt(k.shape[2]), k, v, decay)
    return rms(reads).reshape(len(x), -1) * p["scale"] * silu(x @ p["w_gate"])


def mlstm(p, x):
    def stabilised(q, k, v, i, f):
        c, n, m = 0, 0, 0
        for t in range(len(q)):
            log_f = np.log(sigmoid(f[t]))
            new_m = max(log_f + m, i[t])
            forget, write, m = np.exp(log_f + m - new_m), np.exp(i[t] - new_m), new_m
            c = forget * c + write * np.outer(v[t], k[t])
            n = forget * n + write * k[t]
            h = c @ q[t] / max(abs(n @ q[t]), np.exp(-m))
            yield (h - h.mean()) / np.sqrt(h.var() + 1e-5)

    q, k, v = (convolved(p, x, name) for name in "qkv")
    i, f = 15 * np.tanh(np.array([x @ p["w_i"] + p["b_i"], x @ p["w_f"] + p["b_f"] + [3.75, 5.25]]) / 15)
    h = each_head(stabilised, q, k / np.sqrt(k.shape[2]), v, i, f)
    return h.reshape(len(x), -1) * p["scale"] * sigmoid(x @ p["w_gate"])


def deltanet(p, x, most_beta=1, decay=None):
    def delta_rule(q, k, v, beta, decay):
        state = np.zeros((k.shape[1], v.shape[1]))
        for t in range(len(q)):
            transition = decay[t] * (np.eye(len(state)) - beta[t] * np.outer(k[t], k[t]))
            state = transition @ state + beta[t] * np.outer(k[t], v[t])
            yield q[t] @ state / np.sqrt(len(state))

    q, k, v = (convolved(p, x, name) for name in "qkv")
    q, k = (array / np.sqrt((array**2).sum(-1, keepdims=True) + 1e-6) for array in (q, k))
    beta = most_beta * sigmoid(x @ p["w_beta"])
    reads = each_head(delta_rule, q, k, v, beta, np.ones_like(beta) if decay is None else decay)
    return rms(reads).reshape(len(x), -1) * p["scale"]


def gated_deltanet(p, x):
    _, decay = step_size_and_decay(p, x)
    return deltanet(p, x, most_beta=2, decay=decay) * silu(x @ p["w_gate"])


ORACLES = {oracle.__name__: oracle for oracle in (mamba2, gla, mlstm, deltanet, gated_deltanet)}


def make(cell, **arguments):
    options = {"heads": HEADS, "negative_eigenvalues": True} if cell == "gated_deltanet" else {"heads": HEADS}
    return rnnjax.RNN(cell, 3, 8, options=options if cell in ORACLES else None, rngs=nnx.Rngs(0), **arguments)


def float64_weights(rnn):
    return {name: np.asarray(array, np.float64) for name, array in rnn.cells.layer0.weights().items()}


@jax.jit
def outputs_and_gradients(rnn, x):
    def loss(rnn):
        y, _ = rnn(x)
        return jnp.sin(y).sum(), y

    gradients, y = jax.grad(loss, has_aux=True)(rnn)
    return y, gradients.cells.layer0.weights()


@pytest.mark.parametrize("cell", ORACLES)
def test_values_and_gradients_match_a_float64_loop_and_stay_finite_at_saturated_gates(cell):
    rng = np.random.default_rng(1)
    rnn = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.2 * rng.normal(size=leaf.shape).astype("f4"), make(cell))
    weights = float64_weights(rnn)

    def expected(weights):
        return np.array([ORACLES[cell](weights, row.astype(np.float64)) for row in X])

    y, gradients = jax.device_get(outputs_and_gradients(rnn, X))
    np.testing.assert_allclose(y, expected(weights), atol=1e-4)
    for name, value in weights.items():
        direction = rng.normal(size=value.shape)
        up, down = (np.sin(expected({**weights, name: value + step * direction})).sum() for step in (1e-6, -1e-6))
        assert (gradients[name] * direction).sum() == pytest.approx((up - down) / 2e-6, rel=2e-3, abs=1e-3), name

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs_and_gradients(rnn, 1e4 * X)))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["fused", "chunkwise"])
@pytest.mark.parametrize("case", MATRIX_CASES)
def test_a_kernel_equals_the_cells_own_step(case, kernel):
    assert disagreement(kernel, MATRIX_CASES[case]) is None


@pytest.mark.parametrize("cut", [1, 4])
def test_a_carry_and_resets_equal_separate_sequences(cut):
    rnn = make("gated_deltanet")
    call = jax.jit(lambda x, carry, lengths, resets: rnn(x, carry, lengths, resets))
    resets = np.arange(6) == np.array([[3], [9]])
    whole, last = call(X, rnn.initial_carry(2), np.array([6, 6]), resets)
    np.testing.assert_allclose(whole[0, 3:], gated_deltanet(float64_weights(rnn), X[0, 3:]), atol=1e-4)

    _, carry = call(X, rnn.initial_carry(2), np.array([cut, cut]), resets)
    rest, carry = call(np.roll(X, -cut, 1), carry, np.array([6 - cut] * 2), np.roll(resets, -cut, 1))
    np.testing.assert_allclose(rest[:, : 6 - cut], whole[:, cut:], atol=1e-5)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), carry, last)


class Retention(rnnjax.MatrixCell):
    """A user's cell, with a fixed decay for each head and a term of rank one."""

    def __init__(self, inputs, size, *, rngs):
        self.state_shape = (2, size // 2, size // 2)
        self.read = nnx.Linear(inputs, 3 * size, rngs=rngs)

    def coefficients(self, x):
        q, k, v = jnp.split(jnp.tanh(self.read(x)).reshape(*x.shape[:-1], 2, -1), 3, axis=-1)
        return {"q": q, "k": k, "v": v, "decay": jnp.array([[0.5], [-0.9]]), "a": 0.1, "b": q}


@pytest.mark.parametrize("kernel", ["fused", pytest.param("chunkwise", marks=pytest.mark.slow)])
def test_a_users_cell_gets_the_kernels_and_equals_its_own_step(kernel):
    def loss(rnn):
        return jnp.sin(rnn(X)[0]).sum()

    def by_steps(rnn):
        cell = rnn.cells.layer0
        steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), cell.project(jnp.asarray(X)))
        return jnp.sin(jax.lax.scan(cell.step, cell.initial_carry(2), steps)[1]).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(f))(make(Retention, kernel=kernel)) for f in (loss, by_steps))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {**given, "g": 0}, "must return a dict of q, k and v"),
        (lambda given: {**given, "b": None}, "must return a dict of q, k and v"),
        (lambda given: {**given, "decay": given["q"][..., 0]}, "an axis for the heads"),
        (lambda given: {**given, "decay": jnp.ones(4)}, "an axis for the heads"),
    ],
)
def test_wrong_coefficients_are_named(change, message):
    def coefficients(self, x):
        return {name: value for name, value in change(Retention.coefficients(self, x)).items() if value is not None}

    with pytest.raises(rnnjax.ConfigError, match=message):
        make(type("Wrong", (Retention,), {"coefficients": coefficients}))(X)


@pytest.mark.parametrize("shape", [None, (2, 4), (2, 0, 4)])
def test_a_wrong_state_shape_is_named(shape):
    rnn = make(Retention)
    rnn.cells.layer0.state_shape = shape
    with pytest.raises(rnnjax.ConfigError, match=r"must set self.state_shape to \(heads, keys, values\)"):
        rnn(X)


@pytest.mark.parametrize(
    ("size", "layers", "methods"),
    [(7, 1, {}), (7, 2, {}), (8, 1, {"output": lambda self, reads, x: reads.sum(-2)})],
    ids=["state_shape", "stacked", "output"],
)
def test_an_output_of_another_width_than_the_size_is_named(size, layers, methods):
    with pytest.raises(rnnjax.ConfigError, match=rf"Narrow must give {size} features a step.*but gives \[[46]\]"):
        rnnjax.RNN(type("Narrow", (Retention,), methods), 3, size, layers=layers, rngs=nnx.Rngs(0))


def test_heads_of_one_value_get_a_note(caplog):
    rnnjax.RNN("mlstm", 3, 4, rngs=nnx.Rngs(0))
    assert "each head has one value" in caplog.text


def test_wrong_options_are_named():
    with pytest.raises(rnnjax.ConfigError, match="cannot be shared among 3 heads"):
        rnnjax.Config.load(config(data={"type": "arrays"}, model=[{"type": "gla", "size": 8, "heads": 3}]))
    with pytest.raises(rnnjax.ConfigError, match="heads must be a whole number"):
        rnnjax.RNN("mamba2", 3, 8, options={"heads": 0}, rngs=nnx.Rngs(0))
    with pytest.raises(rnnjax.ConfigError, match="zoneout"):
        make("deltanet", zoneout=0.1)(X)


DATA = sequences(40, time=9)
SGD = {"type": "sgd", "lr": 0.01}


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["mlstm", "gated_deltanet"])
def test_no_way_of_computing_changes_a_run(cell, tmp_path):
    base = config(model=[{"type": cell, "size": 8, "heads": 2, "residual": True, "dropout": 0.1}], optimizer=SGD)
    plain = rnnjax.train(base, data=DATA)
    assert plain.summary["plan"]["kernel"] == "fused"
    for execution in ({"time_chunk": 4, "micro_batch": 3}, {"mesh": {"data": 2, "fsdp": 2}}, {"kernel": "chunkwise"}):
        assert_same_params(rnnjax.train(base, data=DATA, overrides={"execution": execution}).params, plain.params, 2e-5)

    search = {"space": {"optimizer.lr": [0.01, 0.001]}, "sampler": "grid", "group_size": 2, "workers": 1, "keep": 2}
    swept = rnnjax.sweep(base | {"sweep": search}, data=DATA)
    assert {trial["group_size"] for trial in swept.summary["trials"]} == {2}
    assert_same_params(swept.runs[0].params, plain.params, 2e-5)

    rounded = rnnjax.train(base, data=DATA, overrides=["train.precision=bfloat16"])
    assert rounded.summary["test"]["loss"] == pytest.approx(plain.summary["test"]["loss"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ORACLES)
def test_a_stream_and_an_export_give_what_predict_does(cell, tmp_path):
    import onnxruntime

    run = rnnjax.train(config(model=[{"type": cell, "size": 8, "heads": 2}]), data=DATA)
    x = DATA["x"][:3]
    expected = run.predict(x)
    stream = run.stream()
    np.testing.assert_allclose([stream(x[:, [t]]) for t in range(9)][-1], expected, rtol=1e-4)
    run.export(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
def test_inspecting_a_few_rows_at_a_time_equals_all_at_once(monkeypatch):
    run = rnnjax.train(config(model=[{"type": "gla", "size": 8, "heads": 2}]), data=DATA)
    x, lengths = DATA["x"][:5], [9, 3, 5, 1, 7]
    whole = run.inspect(x, lengths=lengths)
    monkeypatch.setattr("rnnjax._src.api.inspection._MOST_PROBE_BYTES", 8000)
    in_parts = run.inspect(x, lengths=lengths)
    assert_same_params(in_parts.states, whole.states, 1e-5)
    assert_same_params(in_parts.gradient_norms, whole.gradient_norms, 1e-5)


def test_the_source_of_the_coefficients_and_of_the_outputs_is_printed():
    (source,) = generated_sources("quickstart", ["model=[{type: gla, size: 4, heads: 1, conv: 0}]"]).values()
    assert source.count("rnnjax_stages[]") == 2


@pytest.mark.slow
def test_a_language_model_carries_its_state_and_generates():
    model = [{"type": "embedding", "size": 8}, {"type": "mamba2", "size": 16, "heads": 2}]
    settings = config(data={"type": "text", "window": 8}, model=model, train={"steps": 200, "eval_every": 200})
    run = rnnjax.train(settings, data=["to be, or not to be. " * 100])
    assert run.generate("to be, or", length=20, temperature=0) == "to be, or not to be. to be, o"


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("cell", ORACLES)
def test_the_benchmarks_version_in_pytorch_is_the_same_layer(cell):
    torch = pytest.importorskip("torch")
    from benchmark.torch_matrix_cells import TORCH_MATRIX_CELLS

    rnn = rnnjax.RNN(cell, 3, 16, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 128, 3)).astype(np.float32)
    weights = {name: torch.tensor(np.array(array)) for name, array in rnn.cells.layer0.weights().items()}
    np.testing.assert_allclose(TORCH_MATRIX_CELLS[cell](weights, torch.tensor(x)), rnn(x)[0], atol=5e-3)
