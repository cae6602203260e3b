# Ablates one GDCN default at a time. To ablate the data defaults, add --data.click_stats false or --data.min_count 1.
# lit-ctr compare --config configs/experiments/ablation.yaml --data.train TASK/train.csv --data.val TASK/valid.csv
models:
  defaults: GDCN
  no embedding L2: {class_path: GDCN, init_args: {embedding_l2: 0}}
  no averaging: {class_path: GDCN, init_args: {averaging: 0}}
  small start: {class_path: GDCN, init_args: {embedding_init: 0.01}}
baseline: defaults
seeds: 1
validation_only: true
data: {label: click}
output: runs/ablation
