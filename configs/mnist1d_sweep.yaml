# A search for a small classifier of MNIST-1D (Greydanus, Apache-2.0).
# Get it with: python scripts/fetch_data.py mnist1d
data:
  type: arrays
  path: data/mnist1d/train.npz
  test_path: data/mnist1d/test.npz
  split: [0.8, 0.2]
task: {type: classification, pool: max}
model:
  - {type: gru, size: 32, layers: 2, name: encoder}
optimizer: {type: adamw, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 64, epochs: 27}
sweep:
  trials: 48
  pruner: halving
  metric: accuracy
  space:
    optimizer.lr: {log_uniform: [3e-4, 1e-1]}
    optimizer.weight_decay: {log_uniform: [1e-3, 0.3]}
    model.encoder.dropout: {uniform: [0, 0.3]}
