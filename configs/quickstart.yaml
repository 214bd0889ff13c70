# A day-ahead forecast of a generated hourly series. It needs no file and no network.
data: {type: synthetic, window: 72}
task: {type: forecast, horizon: 24}
model:
  - {type: lstm, size: 48, name: encoder}
optimizer: {type: adam, lr: 1e-2, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 32, steps: 600, eval_every: 100}
