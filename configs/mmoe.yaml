# Selects MMoE with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/mmoe.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/mmoe
model:
  class_path: lit_ctr.MMoE
