seed: 0
data:
  type: table
  split: null
  seed: 0
  shuffle: true
  scale: true
  path: table.csv
  val_path: null
  test_path: null
  split_by: auto
  targets: [load]
  inputs: null
  categories: []
  time: null
  time_format: null
  series: null
  missing: []
  delimiter: null
  decimal: null
  encoding: null
  header: null
  sheet: null
  duplicates: error
  max_gap: null
  window: 6
  stride: 1
  future_inputs: []
  static: []
  calendar: [hour]
  scale_by: all
  carry: false
task:
  type: forecast
  pool: last
  loss: quantile
  quantiles: [0.1, 0.9]
  horizon: 2
  relative: false
  per_column: false
  season: null
model:
- {type: lstm, name: lstm, size: 3, layers: 1, bidirectional: true, dropout: 0.0,
  residual: false, mlp: null, recurrent_dropout: 0.0, zoneout: 0.0, layer_norm: 
    false, projection: null}
- {type: dropout, name: dropout, rate: 0.1}
optimizer: {type: adamw, lr: 0.01, weight_decay: 0.01, clip_norm: 1.0, 
    clip_value: null, clip_weights: null, schedule: constant, warmup: 0, 
    final_lr_fraction: null, b1: 0.9, b2: 0.999, eps: 1e-08}
train:
  batch_size: 8
  steps: 12
  epochs: null
  eval_every: 4
  checkpoint_every: null
  patience: null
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
