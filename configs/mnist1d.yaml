# Ten digit shapes as noisy, shifted signals of 40 steps (Greydanus, Apache-2.0).
# Get it with: python scripts/fetch_data.py mnist1d
data:
  type: arrays
  path: data/mnist1d/train.npz
  test_path: data/mnist1d/test.npz
  split: [0.9, 0.1]
task: {type: classification, pool: max}
model:
  - {type: gru, size: 48, layers: 2, bidirectional: true, dropout: 0.1, name: encoder}
optimizer: {type: adamw, lr: 1e-2, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 64, epochs: 30}
