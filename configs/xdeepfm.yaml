# Selects xDeepFM with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/xdeepfm.yaml --data.train train.csv --data.label click --output runs/xdeepfm
model:
  class_path: lit_ctr.xDeepFM
