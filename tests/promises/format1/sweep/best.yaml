model:
- {type: conv1d, size: 2, stride: 2}
- {type: gru, size: 2, residual: true}
optimizer: {lr: 0.05027987086068287}
train: {batch_size: 8, steps: 12, eval_every: 4}
execution:
  mesh: {data: 1}
data: {path: arrays.npz, type: arrays}
task: {type: classification}
