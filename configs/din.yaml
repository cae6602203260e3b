# Selects DIN with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/din.yaml --data.train train.csv --data.label click --output runs/din
model:
  class_path: lit_ctr.DIN
