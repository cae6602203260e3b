# Selects DCNv2 with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/dcnv2.yaml --data.train train.csv --data.label click --output runs/dcnv2
model:
  class_path: lit_ctr.DCNv2
