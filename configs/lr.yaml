# Selects LR with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/lr.yaml --data.train train.csv --data.label click --output runs/lr
model:
  class_path: lit_ctr.LR
