# Selects FM with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/fm.yaml --data.train train.csv --data.label click --output runs/fm
model:
  class_path: lit_ctr.FM
