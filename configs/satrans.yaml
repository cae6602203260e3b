# Selects SATrans with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/satrans.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/satrans
model:
  class_path: lit_ctr.SATrans
