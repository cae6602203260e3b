# Selects FCN with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/fcn.yaml --data.train train.csv --data.label click --output runs/fcn
model:
  class_path: lit_ctr.FCN
