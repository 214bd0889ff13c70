# Four days ahead for the seven columns of ETTh1, an electricity transformer's hourly load and oil temperature
# (Zhou et al., CC BY-ND 4.0). Get it with: python scripts/fetch_data.py etth1
data:
  type: table
  path: data/ETTh1.csv
  time: date
  targets: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
  window: 96
  split: [8640, 2880, 2880]  # the 12, 4 and 4 months of the published results
task:
  type: forecast
  horizon: 96
  loss: mae
  relative: true    # predict the change from the last value, since the level drifts
  per_column: true  # each column alone through shared weights: seven times the examples
model:
  - {type: conv1d, size: 128, width: 24, stride: 24, activation: relu, name: patches}  # a day a step
  - {type: gru, size: 128, name: encoder}
  - {type: dropout, rate: 0.1}
optimizer: {type: adamw, lr: 2e-3, schedule: cosine}
train: {batch_size: 64, steps: 1500, eval_every: 250}
