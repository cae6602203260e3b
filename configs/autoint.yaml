# Selects AutoInt with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/autoint.yaml --data.train train.csv --data.label click --output runs/autoint
model:
  class_path: lit_ctr.AutoInt
