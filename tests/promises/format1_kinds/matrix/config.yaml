seed: 0
data: {type: arrays, split: null, seed: 0, shuffle: true, scale: true, folds: null, fold: 0, path: signs.npz, val_path: null, test_path: null, split_by: auto, sample: null, max_length: null, batched: null, x: null, y: null, next_step: false, sample_weight: null}
task:
  type: classification
  head: auto
  metrics: []
  pool: last
  per_step: true
  warmup: 0
  loss: cross_entropy
  label_smoothing: 0.0
  class_weights: null
  multi_label: true
  crf: false
  threshold: 0.5
model:
- {type: mamba2, name: mamba2, size: 4, layers: 1, bidirectional: false, dropout: 0.0, dropout_per_sequence: false, residual: false, mlp: null, heads: 1, key_size: null, conv: 4}
- {type: gla, name: gla, size: 4, layers: 1, bidirectional: false, dropout: 0.0, dropout_per_sequence: false, residual: false, mlp: null, heads: 1, key_size: null, conv: 4}
- {type: mlstm, name: mlstm, size: 4, layers: 1, bidirectional: false, dropout: 0.0, dropout_per_sequence: false, residual: false, mlp: null, heads: 1, key_size: null, conv: 4}
- {type: gated_deltanet, name: gated_deltanet, size: 4, layers: 1, bidirectional: false, dropout: 0.0, dropout_per_sequence: false, residual: false, mlp: null, heads: 1, key_size: null, conv: 4, negative_eigenvalues: false}
optimizer: {type: adam, lr: 0.01, weight_decay: 0.0, clip_norm: null, clip_value: null, clip_weights: null, schedule: plateau, warmup: 0, final_lr_fraction: null, decay_factor: null, decay_every: null, decay_patience: null, b1: 0.9, b2: 0.999, eps: 1e-08}
train:
  batch_size: 8
  steps: 12
  epochs: null
  eval_every: 4
  checkpoint_every: null
  patience: null
  monitor: loss
  monitor_mode: auto
  ema: 0.9
  refit: false
  callbacks: []
  log_to: []
  precision: float32
  log_grad_norm: false
  init_from: null
  freeze: []
execution:
  device: auto
  kernel: auto
  cuda_graphs: auto
  steps_per_dispatch: auto
  micro_batch: auto
  time_chunk: auto
  embedding: auto
  residency: auto
  memory_limit: auto
  mesh: {data: 1, fsdp: 1}
