# Selects WideDeep with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/widedeep.yaml --data.train train.csv --data.label click --output runs/widedeep
model:
  class_path: lit_ctr.WideDeep
