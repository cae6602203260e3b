# Selects DeepFM with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/deepfm.yaml --data.train train.csv --data.label click --output runs/deepfm
model:
  class_path: lit_ctr.DeepFM
