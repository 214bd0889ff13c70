"""Answers a word of Keras or PyTorch in a config with the key, the type or the loss that rnnjax has for it."""

import re
from collections.abc import Collection, Mapping

from rnnjax._src.base.errors import suggest

# Each of our keys, with the words that mean it. Its own name is among them where it is often put in the wrong section.
_KEYS = {
    "model[].size": (
        "units hidden_size hidden_dim hidden_units hidden num_units n_units neurons features hidden_features filters "
        "out_channels channels out_features output_size output_dim embedding_dim embed_dim d_model size"
    ),
    "model[].layers": "layers num_layers n_layers depth",
    "model": "layers",
    "execution.kernel": "kernel",
    "model[].width": "kernel_size kernel",
    "model[].stride": "strides",
    "model[].vocab": "vocab_size num_embeddings input_dim",
    "model[].projection": "proj_size",
    "model[].activation": "nonlinearity",
    "model[].bidirectional": "bidirectional go_backwards",
    "model[].dropout": "dropout dropout_rate rate",
    "model[].rate": "p dropout dropout_rate",
    "model[].type": "class_name cell cell_type rnn_type",
    "optimizer.lr": "learning_rate lr rate initial_learning_rate",
    "optimizer.type": "optimizer",
    "optimizer.b1": "beta_1 beta1",
    "optimizer.b2": "beta_2 beta2",
    "optimizer.eps": "epsilon",
    "optimizer.decay": "rho alpha",
    "optimizer.weight_decay": "weight_decay l2 kernel_regularizer recurrent_regularizer",
    "optimizer.clip_norm": "clip_norm global_clipnorm max_norm max_grad_norm clip_grad_norm gradient_clip_val",
    "optimizer.clip_value": "clip_value",
    "optimizer.schedule": "schedule scheduler lr_scheduler lr_schedule",
    "optimizer.warmup": "warmup_steps",
    "train.epochs": "epochs num_epochs n_epochs max_epochs",
    "train.steps": "steps max_steps num_steps iterations",
    "train.batch_size": "batch_size batch",
    "train.patience": "patience early_stopping",
    "train.eval_every": "eval_every validation_freq val_check_interval",
    "train.precision": "precision dtype mixed_precision",
    "train.freeze": "trainable requires_grad",
    "train.monitor": "monitor",
    "train.ema": "ema ema_decay ema_momentum use_ema",
    "train.callbacks": "callbacks",
    "train.log_to": "logger report_to",
    "optimizer.decay_factor": "gamma factor",
    "optimizer.decay_every": "step_size",
    "task.type": "objective",
    "task.metrics": "metrics",
    "task.label_smoothing": "label_smoothing",
    "data.sample_weight": "sample_weight sample_weights",
    "data.folds": "kfold k_folds n_splits cv",
    "task.loss": "loss criterion loss_fn",
    "task.per_step": "per_step",
    "task.horizon": "horizon forecast_horizon prediction_length",
    "task.class_weights": "class_weight class_weights",
    "data.split": "validation_split val_split test_size",
    "data.val_path": "validation_data",
    "data.inputs": "features",
    "data.shuffle": "shuffle",
    "data.window": "window window_size sequence_length seq_len seq_length lookback timesteps",
    "data.carry": "stateful",
    "execution.device": "device accelerator",
    "seed": "seed random_seed random_state",
}

# Words that have no key of their own, with what to do in their place.
_KEY_ADVICE = {
    "return_sequences return_state": (
        "Every layer gives all its steps, so leave it out. For a target at each step, set task.per_step: true."
    ),
    "input_size input_shape input_dim input_length in_features in_channels batch_input_shape num_classes": (
        "It follows from the data, so leave it out."
    ),
    "batch_first time_major": "A batch is always [batch, time, features], so leave it out.",
    "mask_zero mask_value padding_idx": "Padding is known by the `lengths` of the data, so leave it out.",
    "padding": "A convolution is always padded at the start, which keeps it causal, so leave it out.",
    "bias use_bias": "Every layer has its bias, so leave it out.",
    "betas": "Give them as optimizer.b1 and optimizer.b2.",
    "metrics": "Each task reports its own metrics, so leave it out. One that you have registered goes in task.metrics.",
}

_VALUES = {
    "dense": "linear fully_connected fc",
    "rnn": "simple_rnn simple_rnn_cell rnn_cell elman",
    "lstm": "lstm_cell",
    "gru": "gru_cell",
    "conv1d": "conv convolution convolution1d",
    "embedding": "embed",
    "layer_norm": "layer_normalization",
    "mse": "mean_squared_error mse_loss l2",
    "mae": "mean_absolute_error l1_loss l1",
    "huber": "huber_loss smooth_l1_loss",
    "cross_entropy": (
        "categorical_crossentropy sparse_categorical_crossentropy binary_crossentropy cross_entropy_loss nll_loss "
        "bce_loss bce_with_logits_loss bce"
    ),
}

_LAYER_ADVICE = {
    "bidirectional bilstm bigru": "Set bidirectional: true on the recurrent layer itself.",
    "time_distributed": "A dense layer acts on each step already. For a target at each step, set task.per_step: true.",
    "flatten global_average_pooling1d global_max_pooling1d": "The task pools the steps, as task.pool says.",
    "input input_layer masking": "Shapes and lengths follow from the data, so leave this layer out.",
    "activation relu tanh sigmoid": "Set `activation` on the dense or conv1d layer before it.",
    "softmax log_softmax": "The task's head and loss include the softmax, so leave this layer out.",
    "batch_normalization batch_norm batch_norm1d": "Use layer_norm, or pass a module of your own as model=.",
    "sequential": "List the layers directly under `model`.",
}


def _folded(word: object) -> str:
    """Makes `SimpleRNN`, `simple_rnn` and `nn.SimpleRNN` one word."""
    return re.sub(r"[_\- ]", "", str(word).rpartition(".")[2]).casefold()


def _is_among(word: object, words: str) -> bool:
    return _folded(word) in map(_folded, words.split())


def _advice(word: object, table: Mapping[str, str]) -> str | None:
    return next((advice for words, advice in table.items() if _is_among(word, words)), None)


def suggest_key(word: object, valid: Collection[str]) -> str:
    """Returns a sentence that says what to write for an unknown key, in a section that has the keys `valid`."""
    meanings = [key for key, words in _KEYS.items() if _is_among(word, words)]
    for key in meanings:
        name = key.rpartition(".")[2]
        if name in valid:
            return f"Did you mean {name!r}?"
    advice = _advice(word, _KEY_ADVICE)
    if advice:
        return advice
    if not meanings:
        return suggest(word, valid)
    section, _, name = meanings[0].rpartition(".")
    if section == "model[]":
        return f"Did you mean {name!r}, on a layer under `model` that has it?"
    return f"Did you mean {meanings[0]}?" if section else f"Did you mean {name!r}, at the top of the config?"


def suggest_value(word: object, valid: Collection[str]) -> str | None:
    """Returns a sentence that says what to write for another library's name of a type or a loss, if it is one."""
    for name in valid:
        if _is_among(word, f"{name} {_VALUES.get(name, '')}"):
            return f"Did you mean {name!r}?"
    if "dense" in valid:
        return _advice(word, _LAYER_ADVICE)
    return None
