# Selects PLE with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/ple.yaml --data.train train.csv --data.label click --data.scenario tab --output runs/ple
model:
  class_path: lit_ctr.PLE
