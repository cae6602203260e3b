# Selects FinalMLP with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/finalmlp.yaml --data.train train.csv --data.label click --output runs/finalmlp
model:
  class_path: lit_ctr.FinalMLP
