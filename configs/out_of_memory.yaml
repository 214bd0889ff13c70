# "Out of memory." Long sequences, under a limit that their activations exceed many times over.
# Try: rnnjax doctor configs/out_of_memory.yaml
data: {type: synthetic, kind: adding, window: 4096, rows: 100}
model:
  - {type: lstm, size: 120}
train: {batch_size: 8, steps: 200}
execution: {memory_limit: 12MiB}
