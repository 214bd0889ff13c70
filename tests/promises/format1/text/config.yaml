seed: 0
data: {type: text, split: null, seed: 0, shuffle: true, path: text.txt, val_path: 
    null, test_path: null, split_by: auto, tokenizer: char, lowercase: false, 
    max_vocab: 30000, min_count: 1, window: 4, separator: null, carry: true, 
    restart_every: 32}
task: {type: language_model, loss: cross_entropy, tied: false}
model:
- {type: embedding, name: embedding, size: 2, vocab: null, sparse: false}
- {type: gru, name: gru, size: 2, layers: 1, bidirectional: false, dropout: 0.0, 
    residual: false, mlp: null, recurrent_dropout: 0.0, zoneout: 0.0}
- {type: rnn, name: rnn, size: 2, layers: 1, bidirectional: false, dropout: 0.0, 
    residual: false, mlp: null, recurrent_dropout: 0.0, zoneout: 0.0, activation: 
    tanh}
- {type: slstm, name: slstm, size: 2, layers: 1, bidirectional: false, dropout: 
    0.0, residual: false, mlp: null, recurrent_dropout: 0.0}
- {type: mingru, name: mingru, size: 2, layers: 1, bidirectional: false, dropout: 
    0.0, residual: false, mlp: null}
- {type: minlstm, name: minlstm, size: 2, layers: 1, bidirectional: false, 
    dropout: 0.0, residual: false, mlp: null}
- {type: sru, name: sru, size: 2, layers: 1, bidirectional: false, dropout: 0.0, 
    residual: false, mlp: null}
- {type: lru, name: lru, size: 2, layers: 1, bidirectional: false, dropout: 0.0, 
    residual: false, mlp: null}
- {type: rglru, name: rglru, size: 2, layers: 1, bidirectional: false, dropout: 
    0.0, residual: false, mlp: null}
optimizer: {type: adam, lr: 0.01, weight_decay: 0.0, clip_norm: null, clip_value: 
    null, clip_weights: null, schedule: constant, warmup: 0, final_lr_fraction: 
    null, b1: 0.9, b2: 0.999, eps: 1e-08}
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
