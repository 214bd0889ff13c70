seed: 0
data: {type: arrays, split: null, seed: 0, shuffle: true, scale: true, path: 
    arrays.npz, val_path: null, test_path: null, split_by: auto, sample: null, 
    max_length: null, batched: null}
task: {type: classification, pool: last, per_step: false, warmup: 0, loss: 
    cross_entropy, class_weights: null}
model:
- {type: conv1d, name: conv1d, size: 2, width: null, stride: 2, activation: 
    linear}
- {type: gru, name: gru, size: 2, layers: 1, bidirectional: false, dropout: 0.0, 
    residual: true, mlp: null, recurrent_dropout: 0.0, zoneout: 0.0}
optimizer: {type: adam, lr: 0.05027987086068287, weight_decay: 0.0, clip_norm: 
    null, clip_value: null, clip_weights: null, schedule: constant, warmup: 0, 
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
