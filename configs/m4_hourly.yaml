# Two days ahead for the 414 hourly series of the M4 competition (Makridakis, Spiliotis and Assimakopoulos).
# Get them with: python scripts/fetch_data.py m4_hourly
# The settings were chosen on the last 48 hours of the training file.
data:
  type: table
  path: data/m4_hourly_train.csv
  series: unique_id
  time: ds
  targets: [y]
  window: 192  # a week and a day
  scale_by: series
  split: [0.8, 0.1, 0.1]
task:
  type: forecast
  horizon: 48
  season: [24, 168]
  loss: smape
  normalise: log
  linear: true
  non_negative: true
model:
  - {type: conv1d, size: 128, stride: 24, activation: relu, name: patches}  # a day a step
  - {type: gru, size: 128, name: encoder}
  - {type: dense, size: 512, activation: relu}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.2, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 128, steps: 12000, eval_every: 1000, refit: true}
