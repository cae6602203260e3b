# Selects TwoTower with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/twotower.yaml --data.train events.csv --data.user user_id --data.item item_id
model:
  class_path: lit_ctr.TwoTower
