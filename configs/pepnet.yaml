# Selects PEPNet with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/pepnet.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/pepnet
model:
  class_path: lit_ctr.PEPNet
