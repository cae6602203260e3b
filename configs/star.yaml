# Selects STAR with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/star.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/star
model:
  class_path: lit_ctr.STAR
