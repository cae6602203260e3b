# Selects SharedBottom with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/sharedbottom.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/sharedbottom
model:
  class_path: lit_ctr.SharedBottom
