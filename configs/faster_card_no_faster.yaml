# "Why is an A100 barely faster than a K80?" Thousands of small steps, each waiting for the one before.
# Try: rnnjax doctor configs/faster_card_no_faster.yaml
data: {type: synthetic, kind: adding, window: 4096, rows: 100}
model:
  - {type: lstm, size: 120}
train: {batch_size: 1, steps: 1000}
