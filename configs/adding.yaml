# The adding problem over 600 steps: give the sum of the two marked numbers. Guessing the mean scores an MSE of 0.167.
data: {type: synthetic, kind: adding, window: 600, rows: 20000, split: [0.9, 0.05, 0.05]}
task: {type: regression}
model:
  - {type: gru, size: 32, name: encoder}
optimizer: {type: adam, lr: 1e-2, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 32, steps: 6000, eval_every: 250}
