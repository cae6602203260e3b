# Selects MaskNet with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/masknet.yaml --data.train train.csv --data.label click --output runs/masknet
model:
  class_path: lit_ctr.MaskNet
