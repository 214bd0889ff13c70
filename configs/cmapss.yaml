# Cycles of life left in a turbofan engine, from C-MAPSS FD001 (Saxena and Goebel, NASA).
# Get it with: python scripts/fetch_data.py cmapss
# That adds the target `rul`, capped at 125. Test engines have it on their last cycle alone, so only that is scored.
data:
  type: table
  path: data/cmapss_train.csv
  test_path: data/cmapss_test.csv
  series: engine
  time: cycle
  inputs: [sensor2, sensor3, sensor4, sensor7, sensor8, sensor9, sensor11, sensor12, sensor13, sensor14, sensor15,
           sensor17, sensor20, sensor21]  # the other sensors hardly move in the training file
  targets: [rul]
  window: 30
  split: [0.8, 0.2]
  split_by: series  # validate on whole engines
task: {type: regression}
model:
  - {type: lstm, size: 64, name: encoder}
  - {type: dropout, rate: 0.2}
optimizer: {type: adamw, lr: 3e-3, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 128, epochs: 12}
