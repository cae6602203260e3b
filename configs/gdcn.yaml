# Selects GDCN with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/gdcn.yaml --data.train train.csv --data.label click --output runs/gdcn
model:
  class_path: lit_ctr.GDCN
