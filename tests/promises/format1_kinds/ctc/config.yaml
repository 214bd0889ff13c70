seed: 0
data: {type: arrays, split: null, seed: 0, shuffle: true, scale: true, folds: null, fold: 0, path: transcripts.npz, val_path: null, test_path: null, split_by: auto, sample: null, max_length: null, batched: null, x: null, y: null, next_step: false, sample_weight: null}
task: {type: ctc, head: auto, beam: 1}
model:
- {type: gru, name: gru, size: 2, layers: 1, bidirectional: false, dropout: 0.0, dropout_per_sequence: false, residual: false, mlp: null, recurrent_dropout: 0.0, zoneout: 0.0, recurrent_init: uniform, weight_dropout: 0.0}
optimizer: {type: adam, lr: 0.01, weight_decay: 0.0, clip_norm: null, clip_value: null, clip_weights: null, schedule: constant, warmup: 0, final_lr_fraction: null, decay_factor: null, decay_every: null, decay_patience: null, b1: 0.9, b2: 0.999, eps: 1e-08}
train:
  batch_size: 8
  steps: 12
  epochs: null
  eval_every: 4
  checkpoint_every: null
  patience: null
  monitor: loss
  monitor_mode: auto
  ema: null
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
